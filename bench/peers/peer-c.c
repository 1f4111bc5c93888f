/* One side of 32 B round trips through the C binding, with the traffic of `sidelane bench latency`.
 * It is driven as src/peer.rs describes. It runs on a pinned worker, or with --poll in a loop of its own. */
#define _GNU_SOURCE
#include <getopt.h>
#include <sched.h>
#include <sidelane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WORDS = 4, WARM_UP_TRIPS = 100000 };

typedef struct {
    char address[200];
    bool is_server, is_polled, is_done;
    uint64_t length, began, elapsed; /* In ticks. */
    uint64_t received;
} side;

static void die(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void must(int status) {
    if (status < 0) die(sidelane_last_error());
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return SIDELANE_SECONDS(time.tv_sec) + time.tv_nsec;
}

/* The clock of `sidelane bench`: the CPU's counter, timed against the monotonic clock. */
static uint64_t ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    return (uint64_t)now();
#endif
}

static double measure_tick_ns(void) {
    int64_t began = now(), elapsed;
    uint64_t first = ticks();
    while ((elapsed = now() - began) < SIDELANE_MILLISECONDS(20)) {}
    return (double)elapsed / (double)(ticks() - first);
}

static uint64_t stamp(uint64_t sequence) { return sequence * 0x9e3779b97f4a7c15; }

static inline void send_payload(sidelane_endpoint *endpoint, sidelane_conn_id conn, uint64_t sequence) {
    uint64_t words[WORDS];
    for (int at = 0; at < WORDS; at++) words[at] = stamp(sequence) + at;
    must(sidelane_send(endpoint, conn, words, sizeof words));
}

static inline void check_payload(const sidelane_event *message, uint64_t sequence) {
    uint64_t word, wrong = 0;
    if (message->size != WORDS * sizeof word) die("a payload had the wrong size");
    for (int at = 0; at < WORDS; at++) {
        memcpy(&word, (const char *)message->data + at * sizeof word, sizeof word);
        wrong |= word ^ (stamp(sequence) + at);
    }
    if (wrong) die("a payload was wrong or missing");
}

static void on_rarer_event(sidelane_endpoint *endpoint, const sidelane_event *event, side *self) {
    if (event->type == SIDELANE_EVENT_REQUEST) must(sidelane_accept(endpoint, event->request, NULL));
    if (event->type == SIDELANE_EVENT_CONNECTED && !self->is_server) send_payload(endpoint, event->conn, 1);
    if (event->type != SIDELANE_EVENT_CLOSED) return;
    if (event->status != SIDELANE_OK) die(event->reason);
    self->is_done = true;
    if (!self->is_polled) must(sidelane_worker_stop_all(endpoint));
}

static void on_server_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    side *self = user;
    if (event->type == SIDELANE_EVENT_MESSAGE) {
        check_payload(event, ++self->received);
        send_payload(endpoint, event->conn, self->received);
    } else {
        on_rarer_event(endpoint, event, self);
    }
}

static void on_client_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    side *self = user;
    if (event->type != SIDELANE_EVENT_MESSAGE) return on_rarer_event(endpoint, event, self);
    check_payload(event, ++self->received);
    bool is_last = self->elapsed >= self->length;
    if (!is_last) send_payload(endpoint, event->conn, self->received + 1);
    /* As there, the clock is read for each trip, while the next message is on its way. */
    uint64_t time = ticks();
    if (self->received <= WARM_UP_TRIPS) self->began = time;
    self->elapsed = time - self->began;
    if (is_last) must(sidelane_close(endpoint, event->conn));
}

static int start(sidelane_endpoint *endpoint, const sidelane_worker *worker, void **user) {
    (void)worker;
    side *self = *user;
    sidelane_connect_options options = {.wait_for_listener_ns = SIDELANE_SECONDS(15)};
    return self->is_server ? sidelane_listen(endpoint, self->address, NULL)
                           : sidelane_connect_with(endpoint, self->address, &options, sizeof options, NULL);
}

static void run_on_worker(side *self, sidelane_event_fn on_event, const char *core) {
    sidelane_config *config;
    sidelane_runtime *runtime;
    sidelane_handler handler = {.start = start, .event = on_event};
    must(sidelane_config_new(&config));
    must(sidelane_config_set(config, "workers.cores", core));
    must(sidelane_runtime_start(config, &handler, sizeof handler, self, &runtime));
    must(sidelane_runtime_join(runtime));
    must(sidelane_runtime_free(runtime));
    sidelane_config_free(config);
}

static void run_polled(side *self, sidelane_event_fn on_event, const char *core) {
    sidelane_endpoint *endpoint;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(atoi(core), &cores);
    if (sched_setaffinity(0, sizeof cores, &cores) != 0) die("cannot run on that core");
    must(sidelane_endpoint_new(NULL, &endpoint));
    must(start(endpoint, NULL, &(void *){self}));
    while (!self->is_done) must(sidelane_poll(endpoint, on_event, self));
    must(sidelane_endpoint_free(endpoint));
}

int main(int count, char **words) {
    static const struct option options[] = {
        {"dir", 1, NULL, 'd'},    {"core", 1, NULL, 'c'}, {"size", 1, NULL, 'z'}, {"milliseconds", 1, NULL, 'm'},
        {"server", 0, NULL, 's'}, {"poll", 0, NULL, 'p'}, {0},
    };
    side self = {0};
    const char *core = "0";
    double tick_ns = measure_tick_ns();
    for (int option; (option = getopt_long(count, words, "", options, NULL)) != -1;) {
        if (option == 'd') snprintf(self.address, sizeof self.address, "shm://%s/c", optarg);
        if (option == 'c') core = optarg;
        if (option == 'm') self.length = (uint64_t)(1e6 * atoi(optarg) / tick_ns);
        if (option == 's') self.is_server = true;
        if (option == 'p') self.is_polled = true;
        if (option == '?' || (option == 'z' && atoi(optarg) != 8 * WORDS)) die("cannot do what the arguments ask");
    }
    setlinebuf(stdout);
    puts("");
    if (getchar() == EOF) die("nobody said when to start");
    (self.is_polled ? run_polled : run_on_worker)(&self, self.is_server ? on_server_event : on_client_event, core);
    double trips = (double)(self.received - WARM_UP_TRIPS);
    printf("{\"messages\": %.0f, \"round_trip_ns\": {\"mean\": %f}}\n", trips, tick_ns * (double)self.elapsed / trips);
    getchar();
}
