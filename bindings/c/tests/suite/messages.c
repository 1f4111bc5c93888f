#include <pthread.h>

#include "harness.h"

static sidelane_buffer *kept;

static bool keep(struct side *side, const sidelane_event *event) {
    sidelane_buffer *again;
    if (event->type != SIDELANE_EVENT_MESSAGE) return false;
    OK(sidelane_keep(side->endpoint, event, &kept));
    CHECK(event->size < LARGE || sidelane_buffer_data(kept) == event->data);
    FAILS(INVALID, sidelane_keep(side->endpoint, event, &again));
    return false;
}

TEST(messages_of_every_size_arrive_whole_and_in_order) {
    const size_t sizes[] = {0, 1, 32, 2048, 2049, LARGE}, count = sizeof sizes / sizeof *sizes;
    connect_sides();
    for (size_t at = 0; at < count; at++) OK(sidelane_send(client.endpoint, client.conn, sizes[at] ? pattern : NULL, sizes[at]));
    OK(sidelane_flush(client.endpoint));
    for (size_t at = 0; at < count; at++) {
        const sidelane_event *message = AWAIT(server, MESSAGE);
        CHECK(message->conn == server.conn && holds(message, pattern, sizes[at]) && message->header_size == 0);
    }
    /* Short ones are copied in several ways. */
    for (size_t size = 2; size <= 65; size++) {
        OK(sidelane_send(client.endpoint, client.conn, pattern + size, size));
        CHECK(holds(AWAIT(server, MESSAGE), pattern + size, size));
    }
}

TEST(headers_go_before_copies_and_buffers) {
    connect_sides();
    FAILS(TOO_LARGE, sidelane_send_with_header(client.endpoint, client.conn, pattern, SIDELANE_MAX_HEADER + 1, NULL, 0));
    OK(sidelane_send_with_header(client.endpoint, client.conn, pattern, SIDELANE_MAX_HEADER, "body", 4));
    OK(sidelane_send_buffer_with_header(client.endpoint, client.conn, "head", 4, filled(&client, LARGE)));
    OK(sidelane_send(client.endpoint, client.conn, NULL, 0));
    const sidelane_event *first = AWAIT(server, MESSAGE), *second = AWAIT(server, MESSAGE);
    CHECK(holds(first, "body", 4) && first->header_size == SIDELANE_MAX_HEADER && !memcmp(first->header, pattern, 64));
    CHECK(holds(second, pattern, LARGE) && second->header_size == 4 && !memcmp(second->header, "head", 4));
    CHECK(AWAIT(server, MESSAGE)->header_size == 0);
}

TEST(a_refused_buffer_stays_the_callers) {
    connect_sides();
    sidelane_buffer *buffer = filled(&client, LARGE);
    FAILS(CLOSED, sidelane_send_buffer(client.endpoint, server.conn, buffer));
    FAILS(INVALID, sidelane_send_buffer(server.endpoint, server.conn, buffer));
    CHECK(sidelane_buffer_mutable_data(buffer));
    OK(sidelane_buffer_truncate(buffer, 5000));
    OK(sidelane_buffer_truncate(buffer, 6000));
    OK(sidelane_send_buffer(client.endpoint, client.conn, buffer));
    CHECK(holds(AWAIT(server, MESSAGE), pattern, 5000));
}

TEST(a_shared_buffer_is_read_only_and_is_sent_twice) {
    connect_sides();
    sidelane_buffer *first = filled(&client, 5000), *second;
    OK(sidelane_buffer_share(first, &second));
    CHECK(sidelane_buffer_data(first) == sidelane_buffer_data(second) && sidelane_buffer_size(second) == 5000);
    CHECK(!sidelane_buffer_mutable_data(first) && !sidelane_buffer_mutable_data(second));
    FAILS(INVALID, sidelane_buffer_truncate(first, 1));
    OK(sidelane_send_buffer(client.endpoint, client.conn, first));
    CHECK(holds(AWAIT(server, MESSAGE), pattern, 5000));
    OK(sidelane_send_buffer(client.endpoint, client.conn, second));
    CHECK(holds(AWAIT(server, MESSAGE), pattern, 5000));
}

TEST(a_kept_message_can_be_sent_on) {
    sidelane_buffer *other;
    connect_sides();
    server.hook = keep;
    for (size_t size = 1; size <= LARGE; size *= 1024) {
        OK(sidelane_send_buffer(client.endpoint, client.conn, filled(&client, size)));
        FAILS(INVALID, sidelane_keep(server.endpoint, AWAIT(server, MESSAGE), &other));
        FAILS(INVALID, sidelane_buffer_share(kept, &other));
        CHECK(!sidelane_buffer_mutable_data(kept));
        OK(sidelane_send_buffer(server.endpoint, server.conn, kept));
        CHECK(holds(AWAIT(client, MESSAGE), pattern, size));
    }
}

static void *check_and_free(void *buffer) {
    CHECK(sidelane_buffer_size(buffer) == LARGE && memcmp(sidelane_buffer_data(buffer), pattern, LARGE) == 0);
    sidelane_buffer_free(buffer);
    return NULL;
}

TEST(buffers_outlive_their_endpoint_on_any_thread) {
    pthread_t thread;
    connect_sides();
    server.hook = keep;
    OK(sidelane_send(client.endpoint, client.conn, pattern, LARGE));
    AWAIT(server, MESSAGE);
    sidelane_buffer *own = filled(&server, LARGE);
    OK(sidelane_endpoint_free(server.endpoint));
    server.endpoint = NULL;
    AWAIT(client, CLOSED);
    CHECK(pthread_create(&thread, NULL, check_and_free, kept) == 0);
    check_and_free(own);
    CHECK(pthread_join(thread, NULL) == 0);
}

TEST(a_paused_peer_holds_its_sender_back_and_loses_nothing) {
    size_t sent = 0;
    connect_sides();
    OK(sidelane_pause(server.endpoint, server.conn));
    while (sidelane_send(client.endpoint, client.conn, pattern + sent, 2000) == SIDELANE_OK) sent++;
    FAILS(FULL, sidelane_send(client.endpoint, client.conn, pattern, 2000));
    turn();
    CHECK(sent > 0 && !has_event(&server, SIDELANE_EVENT_MESSAGE));
    OK(sidelane_resume(server.endpoint, server.conn));
    CHECK(AWAIT(client, WRITABLE)->conn == client.conn);
    for (size_t at = 0; at < sent; at++) CHECK(holds(AWAIT(server, MESSAGE), pattern + at, 2000));
}

TEST(an_empty_pool_says_when_it_has_room) {
    sidelane_buffer *first, *second;
    FAILS(TOO_LARGE, sidelane_alloc(client.endpoint, SIZE_MAX, &first));
    OK(sidelane_alloc(client.endpoint, 5 << 20, &first));
    FAILS(POOL_EMPTY, sidelane_alloc(client.endpoint, 5 << 20, &second));
    sidelane_buffer_free(first);
    AWAIT(client, POOL_READY);
    OK(sidelane_alloc(client.endpoint, 5 << 20, &second));
    sidelane_buffer_free(second);
}
