/* suite ADDRESS [FILTER]: runs the tests over the address's transport. Its port, if any, must be 0. */
#include "harness.h"

#include <poll.h>
#include <time.h>

enum { MOST_TESTS = 100 };

/* An event, with copies of what it points to. */
typedef struct note {
    sidelane_event event;
    sidelane_peer peer;
    bool was_awaited;
    struct note *next;
} note;

struct side server, client;
sidelane_config *config;
const char *address, *free_address;
unsigned char pattern[LARGE];

static struct {
    const char *name;
    void (*run)(void);
} tests[MOST_TESTS];
static size_t test_count;
static const char *current_test = "", *given_address;

void add_test(const char *name, void (*test)(void)) {
    CHECK(test_count < MOST_TESTS);
    tests[test_count].name = name;
    tests[test_count++].run = test;
}

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: %s failed over %s: %s\nthe last error: %s\n", file, line, current_test, given_address, what,
            sidelane_last_error());
    _Exit(1);
}

void check_status(int status, int expected, const char *file, int line, const char *call) {
    if (status == expected && (status == SIDELANE_OK || *sidelane_last_error())) return;
    fprintf(stderr, "%s, where this was expected: %s\n", sidelane_strerror(status), sidelane_strerror(expected));
    fail(file, line, call);
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return SIDELANE_SECONDS(time.tv_sec) + time.tv_nsec;
}

static void *copy(const void *bytes, size_t size) { return size ? memcpy(malloc(size), bytes, size) : NULL; }

static char *copy_text(const char *text) { return text ? strdup(text) : NULL; }

static void on_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    struct side *side = user;
    CHECK(endpoint == side->endpoint);
    if (side->hook && side->hook(side, event)) return;
    if (event->type == SIDELANE_EVENT_REQUEST) OK(sidelane_defer(endpoint, event->request));
    note *new = calloc(1, sizeof *new);
    new->event = *event;
    new->event.data = copy(event->data, event->size);
    new->event.header = copy(event->header, event->header_size);
    new->event.reason = strdup(event->reason);
    if (event->peer) {
        new->peer = *event->peer;
        new->peer.address = strdup(event->peer->address);
        new->peer.transport = strdup(event->peer->transport);
        new->peer.certificate = copy_text(event->peer->certificate);
        new->peer.listener = copy_text(event->peer->listener);
        new->event.peer = &new->peer;
    }
    if (event->remote) {
        sidelane_remote *remote;
        OK(sidelane_remote_copy(event->remote, &remote));
        new->event.remote = remote;
    }
    *side->last_note = new;
    side->last_note = &new->next;
}

void turn(void) {
    struct side *sides[] = {&server, &client};
    struct pollfd watched[2];
    nfds_t count = 0;
    bool is_idle = true;
    for (int at = 0; at < 2; at++) {
        if (!sides[at]->endpoint) continue;
        int work = sidelane_poll(sides[at]->endpoint, on_event, sides[at]);
        CHECK(work >= 0);
        is_idle = is_idle && work == 0 && sidelane_prepare_sleep(sides[at]->endpoint) == 1;
        watched[count++] = (struct pollfd){.fd = sidelane_fd(sides[at]->endpoint), .events = POLLIN};
    }
    /* Briefly, since a test may be waiting for another thread. */
    if (is_idle) poll(watched, count, 1);
}

static note *find(const struct side *side, int type) {
    note *found = side->notes;
    while (found && (found->was_awaited || found->event.type != type)) found = found->next;
    return found;
}

bool has_event(const struct side *side, int type) { return find(side, type); }

const sidelane_event *await_event(struct side *side, int type, const char *file, int line) {
    note *found;
    for (int64_t deadline = now() + PATIENCE; !(found = find(side, type)); turn()) {
        if (now() > deadline) fail(file, line, "the event did not come");
    }
    found->was_awaited = true;
    return &found->event;
}

void finish_connecting(void) {
    OK(sidelane_accept(server.endpoint, AWAIT(server, REQUEST)->request, &server.conn));
    CHECK(AWAIT(server, CONNECTED)->conn == server.conn);
    CHECK(AWAIT(client, CONNECTED)->conn == client.conn);
}

void connect_sides(void) {
    OK(sidelane_connect(client.endpoint, address, &client.conn));
    finish_connecting();
}

bool is_over(const char *transport) { return strncmp(address, transport, strlen(transport)) == 0; }

bool holds(const sidelane_event *event, const void *bytes, size_t size) {
    return event->size == size && (size == 0 || memcmp(event->data, bytes, size) == 0);
}

sidelane_buffer *filled(struct side *side, size_t size) {
    sidelane_buffer *buffer;
    OK(sidelane_alloc(side->endpoint, size, &buffer));
    memcpy(sidelane_buffer_mutable_data(buffer), pattern, size);
    return buffer;
}

static void open_side(struct side *opened) {
    *opened = (struct side){.last_note = &opened->notes};
    OK(sidelane_endpoint_new(config, &opened->endpoint));
}

static void close_side(struct side *side) {
    /* A graceful close could wait for the other side, which this thread would have to poll. */
    sidelane_abort(side->endpoint, side->conn);
    OK(sidelane_endpoint_free(side->endpoint));
    for (note *next, *old = side->notes; old; old = next) {
        const void *copies[] = {old->event.data,     old->event.header,     old->event.reason, old->peer.address,
                                old->peer.transport, old->peer.certificate, old->peer.listener};
        for (size_t at = 0; at < sizeof copies / sizeof *copies; at++) free((void *)copies[at]);
        sidelane_remote_free((sidelane_remote *)old->event.remote);
        next = old->next;
        free(old);
    }
}

/* Only a port of 0 can be listened at again and again. */
static const char *unique(char place[static 200], size_t test, char suffix) {
    if (strncmp(given_address, "shm", 3) != 0) return given_address;
    snprintf(place, 200, "%s%zu%c", given_address, test, suffix);
    return place;
}

static void run(size_t test) {
    char first[200], second[200];
    sidelane_listener *listener;
    current_test = tests[test].name;
    OK(sidelane_config_parse("pool.size = '8MiB'\n"
                             "workers = { idle = 'sleep', pinning = 'off' }\n"
                             "timeouts = { connect = '2min', accept = '2min' }",
                             &config));
    open_side(&server);
    open_side(&client);
    OK(sidelane_listen(server.endpoint, unique(first, test, 'a'), &listener));
    address = sidelane_listener_address(listener);
    free_address = unique(second, test, 'b');
    tests[test].run();
    close_side(&client);
    close_side(&server);
    sidelane_listener_free(listener);
    sidelane_config_free(config);
}

int main(int count, char **words) {
    CHECK(count == 2 || count == 3);
    given_address = words[1];
    for (uint32_t at = 0; at < LARGE; at++) pattern[at] = (unsigned char)(at * 2654435761u >> 24);
    size_t passed = 0;
    for (size_t test = 0; test < test_count; test++) {
        if (count == 3 && !strstr(tests[test].name, words[2])) continue;
        run(test);
        passed++;
    }
    printf("%zu C tests passed over %s\n", passed, given_address);
}
