#include "harness.h"

enum { WARM_UP = 300, MEASURED = 1000 };

/* AddressSanitizer's. It sees Rust's allocations too, since they come from malloc. */
int __sanitizer_install_malloc_and_free_hooks(void (*on_malloc)(const volatile void *, size_t),
                                              void (*on_free)(const volatile void *));

static _Thread_local size_t allocations;
static size_t answers;

static void on_malloc(const volatile void *start, size_t size) { (void)start, (void)size, allocations++; }

static void on_free(const volatile void *start) { (void)start; }

__attribute__((constructor)) static void count_allocations(void) {
    CHECK(__sanitizer_install_malloc_and_free_hooks(on_malloc, on_free));
}

static bool echo(struct side *side, const sidelane_event *event) {
    sidelane_buffer *kept;
    if (event->type == SIDELANE_EVENT_CALL) {
        OK(sidelane_respond(side->endpoint, event->responder, event->data, event->size));
    } else if (event->type == SIDELANE_EVENT_MESSAGE && event->header_size == 0) {
        OK(sidelane_send(side->endpoint, event->conn, event->data, event->size));
    } else if (event->type == SIDELANE_EVENT_MESSAGE) {
        OK(sidelane_keep(side->endpoint, event, &kept));
        OK(sidelane_send_buffer(side->endpoint, event->conn, kept));
    }
    return true;
}

static bool count_answers(struct side *side, const sidelane_event *event) {
    (void)side;
    answers += holds(event, pattern, 32);
    return true;
}

static void check_allocates_nothing(void (*ask)(void)) {
    size_t before = allocations;
    connect_sides();
    CHECK(allocations > before);
    server.hook = echo, client.hook = count_answers, answers = 0;
    for (size_t trip = 0; trip < WARM_UP + MEASURED; trip++) {
        if (trip == WARM_UP) before = allocations;
        ask();
        UNTIL(answers > trip);
    }
    CHECK(allocations == before);
}

static void send_copy(void) { OK(sidelane_send(client.endpoint, client.conn, pattern, 32)); }

static void send_buffer(void) {
    OK(sidelane_send_buffer_with_header(client.endpoint, client.conn, "keep", 4, filled(&client, 32)));
}

static void call(void) { OK(sidelane_call(client.endpoint, client.conn, 1, pattern, 32, PATIENCE, 0, NULL)); }

TEST(a_round_trip_allocates_nothing) { check_allocates_nothing(send_copy); }

TEST(a_round_trip_of_buffers_allocates_nothing) { check_allocates_nothing(send_buffer); }

TEST(a_call_allocates_nothing) { check_allocates_nothing(call); }

TEST(a_refusal_allocates_nothing) {
    connect_sides();
    while (sidelane_send(client.endpoint, client.conn, pattern, 2000) == SIDELANE_OK) {}
    size_t before = allocations;
    CHECK(sidelane_send(client.endpoint, client.conn, pattern, 2000) == SIDELANE_ERR_FULL && allocations == before);
}
