#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "harness.h"

typedef struct {
    size_t index;
    sidelane_topic_id topic;
    atomic_int requests, timers, mails, drains, stops, bytes;
} worker;

static worker workers[2];
static sidelane_runtime *runtime;
static int pipe_ends[2];

static int on_start(sidelane_endpoint *endpoint, const sidelane_worker *report, void **user) {
    CHECK(*user == workers && report->count == 2 && *report->name && report->core == -1 && report->warnings);
    worker *self = *user = &workers[report->index];
    *self = (worker){.index = report->index};
    sidelane_topic_options options = {.flags = SIDELANE_TOPIC_ACROSS_WORKERS};
    return sidelane_topic_open_with(endpoint, "all", &options, sizeof options, &self->topic);
}

/* Mail is a function for the worker to run. */
typedef struct {
    void (*run)(sidelane_endpoint *endpoint, worker *self);
} errand;

/* Worker 1 serves every client. */
static void on_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    worker *self = user;
    switch (event->type) {
    case SIDELANE_EVENT_REQUEST:
        self->requests++;
        OK(self->index == 1 ? sidelane_accept(endpoint, event->request, NULL)
                            : sidelane_worker_hand_off(endpoint, event->request, 1));
        break;
    case SIDELANE_EVENT_CALL:
        OK(sidelane_respond(endpoint, event->responder, &self->index, sizeof self->index));
        break;
    case SIDELANE_EVENT_TIMER:
        self->timers += (int)event->token;
        break;
    case SIDELANE_EVENT_MAIL:
        ((errand *)event->mail)->run(endpoint, self);
        self->mails++;
        break;
    case SIDELANE_EVENT_DRAIN_BEGUN:
        self->drains += event->value > 0;
        break;
    }
}

static void on_stop(sidelane_endpoint *endpoint, void *user) {
    OK(sidelane_flush(endpoint));
    ((worker *)user)->stops++;
}

static void start(sidelane_turn_fn on_turn) {
    sidelane_handler handler = {.start = on_start, .event = on_event, .turn = on_turn, .stop = on_stop};
    OK(sidelane_config_set(config, "workers.count", "2"));
    OK(sidelane_runtime_start(config, &handler, sizeof handler, workers, &runtime));
}

static void run_on(size_t index, void (*run)(sidelane_endpoint *endpoint, worker *self)) {
    int before = workers[index].mails;
    errand mail = {run};
    OK(sidelane_runtime_mail(runtime, index, &mail));
    UNTIL(workers[index].mails > before);
}

static void publish(sidelane_endpoint *endpoint, worker *self) {
    OK(sidelane_publish(endpoint, self->topic, "news", 4, NULL));
}

TEST(workers_serve_calls_and_a_topic_and_drain) {
    sidelane_listener *listener;
    sidelane_stats *stats;
    uint64_t count = 0;
    start(NULL);
    OK(sidelane_runtime_listen(runtime, free_address, &listener));
    sidelane_conn_id conns[2];
    for (int at = 0; at < 2; at++) {
        OK(sidelane_connect(client.endpoint, sidelane_listener_address(listener), &conns[at]));
        OK(sidelane_call(client.endpoint, conns[at], 1, NULL, 0, PATIENCE, 0, NULL));
        CHECK(holds(AWAIT(client, RESPONSE), &(size_t){1}, sizeof(size_t)));
    }
    CHECK(workers[0].requests > 0 && workers[1].requests == 2);
    OK(sidelane_runtime_stats(runtime, &stats));
    UNTIL(sidelane_stats_get(stats, 1, "messages_received", &count) == SIDELANE_OK && count == 2);
    sidelane_stats_free(stats);

    OK(sidelane_subscribe(client.endpoint, conns[0], "all", SIDELANE_LAG_HOLD, NULL));
    AWAIT(client, SUBSCRIBED);
    run_on(0, publish);
    CHECK(holds(AWAIT(client, PUBLISHED), "news", 4));

    for (int at = 0; at < 2; at++) OK(sidelane_close(client.endpoint, conns[at]));
    for (int at = 0; at < 2; at++) AWAIT(client, CLOSED);
    OK(sidelane_runtime_drain(runtime, PATIENCE));
    CHECK(workers[0].drains == 1 && workers[0].stops == 1 && workers[1].stops == 1);
    FAILS(CLOSED, sidelane_runtime_join(runtime));
    FAILS(CLOSED, sidelane_runtime_listen(runtime, free_address, NULL));
    FAILS(CLOSED, sidelane_runtime_mail(runtime, 0, NULL));
    OK(sidelane_runtime_free(runtime));
    sidelane_listener_free(listener);
}

static sidelane_timer_id timers[2];

static void set_timers(sidelane_endpoint *endpoint, worker *self) {
    OK(sidelane_worker_set_timer(endpoint, SIDELANE_FOREVER, 100, &timers[self->index]));
    OK(sidelane_worker_set_timer(endpoint, SIDELANE_MILLISECONDS(1), 5, NULL));
}

static void cancel_timers(sidelane_endpoint *endpoint, worker *self) {
    FAILS(CLOSED, sidelane_worker_cancel_timer(endpoint, timers[1 - self->index]));
    OK(sidelane_worker_cancel_timer(endpoint, timers[self->index]));
    FAILS(CLOSED, sidelane_worker_cancel_timer(endpoint, timers[self->index]));
}

TEST(a_timer_belongs_to_its_worker) {
    start(NULL);
    for (size_t index = 0; index < 2; index++) run_on(index, set_timers);
    UNTIL(workers[0].timers == 5 && workers[1].timers == 5);
    run_on(0, cancel_timers);
    OK(sidelane_runtime_stop(runtime));
    OK(sidelane_runtime_join(runtime));
    OK(sidelane_runtime_free(runtime));
}

static void watch(sidelane_endpoint *endpoint, worker *self) {
    (void)self;
    FAILS(INVALID, sidelane_worker_watch(endpoint, -1));
    OK(sidelane_worker_watch(endpoint, pipe_ends[0]));
}

static size_t stop_at_a_byte(sidelane_endpoint *endpoint, void *user) {
    worker *self = user;
    if (self->index != 0 || read(pipe_ends[0], &(char){0}, 1) != 1) return 0;
    self->bytes++;
    OK(sidelane_worker_unwatch(endpoint, pipe_ends[0]));
    OK(sidelane_worker_stop_all(endpoint));
    return 1;
}

TEST(a_descriptor_wakes_a_worker_which_stops_them_all) {
    CHECK(pipe2(pipe_ends, O_NONBLOCK) == 0);
    start(stop_at_a_byte);
    run_on(0, watch);
    CHECK(write(pipe_ends[1], "x", 1) == 1);
    UNTIL(workers[0].stops == 1 && workers[1].stops == 1);
    CHECK(workers[0].bytes == 1);
    OK(sidelane_runtime_free(runtime));
    close(pipe_ends[0]);
    close(pipe_ends[1]);
}

static void overstep(sidelane_endpoint *endpoint, worker *self) {
    FAILS(INVALID, sidelane_poll(endpoint, on_event, self));
    FAILS(INVALID, sidelane_wait(endpoint, 0));
    FAILS(INVALID, sidelane_endpoint_free(endpoint));
    FAILS(INVALID, sidelane_runtime_join(runtime));
    FAILS(INVALID, sidelane_runtime_drain(runtime, 0));
    FAILS(INVALID, sidelane_runtime_free(runtime));
}

TEST(a_worker_cannot_poll_free_or_wait_for_itself) {
    start(NULL);
    run_on(1, overstep);
    FAILS(INVALID, sidelane_runtime_mail(runtime, 2, NULL));
    FAILS(INVALID, sidelane_worker_stop_all(client.endpoint));
    OK(sidelane_runtime_free(runtime));
    CHECK(workers[0].stops == 1 && workers[1].stops == 1);
}

static int fail_on_second(sidelane_endpoint *endpoint, const sidelane_worker *report, void **user) {
    OK(on_start(endpoint, report, user));
    return report->index == 1 ? sidelane_listen(endpoint, "nonsense", NULL) : SIDELANE_OK;
}

TEST(a_failed_start_is_reported_and_stops_the_other_workers) {
    sidelane_handler handler = {.start = fail_on_second, .event = on_event, .stop = on_stop};
    OK(sidelane_config_set(config, "workers.count", "2"));
    FAILS(INVALID, sidelane_runtime_start(config, &handler, sizeof handler, workers, &runtime));
    SAYS("nonsense");
    CHECK(workers[0].stops == 1 && workers[1].stops == 0);
}

static int check_core(sidelane_endpoint *endpoint, const sidelane_worker *report, void **user) {
    (void)endpoint, (void)user;
    cpu_set_t cores;
    CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0);
    return CPU_COUNT(&cores) == 1 && sched_getcpu() == report->core ? SIDELANE_OK : SIDELANE_ERR_HOST;
}

TEST(a_worker_is_pinned) {
    sidelane_handler handler = {.start = check_core, .event = on_event};
    OK(sidelane_config_set(config, "workers.pinning", "require"));
    OK(sidelane_runtime_start(config, &handler, sizeof handler, NULL, &runtime));
    OK(sidelane_runtime_free(runtime));
}
