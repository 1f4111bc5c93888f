#include <stdatomic.h>

#include "harness.h"

enum { ALL_RIGHTS = SIDELANE_RIGHT_READ | SIDELANE_RIGHT_WRITE | SIDELANE_RIGHT_ATOMIC, SIZE = 64 << 10 };

static sidelane_window *window;
static sidelane_buffer *kept;

/* The server's new window, as the client has it. */
static const sidelane_remote *grant(uint32_t rights) {
    connect_sides();
    OK(sidelane_window_new(SIZE, rights, &window));
    OK(sidelane_send_window(server.endpoint, server.conn, window, "table", 5));
    const sidelane_event *event = AWAIT(client, WINDOW);
    CHECK(event->header_size == 5 && memcmp(event->header, "table", 5) == 0);
    CHECK(sidelane_remote_size(event->remote) == SIZE && sidelane_remote_rights(event->remote) == rights);
    return event->remote;
}

static const sidelane_event *done(uint64_t token) {
    const sidelane_event *event = AWAIT(client, DONE);
    CHECK(event->token == token && event->status == SIDELANE_OK && event->conn == client.conn);
    return event;
}

static bool window_holds(size_t offset, const void *bytes, size_t size) {
    static unsigned char found[SIZE];
    OK(sidelane_window_read(window, offset, found, size));
    return memcmp(found, bytes, size) == 0;
}

static bool keep_reads(struct side *side, const sidelane_event *event) {
    if (event->type == SIDELANE_EVENT_DONE) OK(sidelane_keep(side->endpoint, event, &kept));
    return false;
}

TEST(a_window_is_written_and_read) {
    const sidelane_remote *remote = grant(ALL_RIGHTS);
    OK(sidelane_write(client.endpoint, remote, 3, "abc", 3, 1));
    done(1);
    OK(sidelane_write_buffer(client.endpoint, remote, 100, filled(&client, 5000), 2));
    done(2);
    OK(sidelane_write_buffer_with_notice(client.endpoint, remote, 8000, filled(&client, 9), 77, 3));
    done(3);
    CHECK(AWAIT(server, NOTIFIED)->value == 77);
    CHECK(window_holds(3, "abc", 3) && window_holds(100, pattern, 5000) && window_holds(8000, pattern, 9));

    OK(sidelane_window_write(window, SIZE - 4, "last", 4));
    client.hook = keep_reads;
    OK(sidelane_read(client.endpoint, remote, SIZE - 4, 4, 4));
    CHECK(holds(done(4), "last", 4) && memcmp(sidelane_buffer_data(kept), "last", 4) == 0);
    sidelane_buffer_free(kept);
    sidelane_window_free(window);
}

TEST(a_peer_uses_atomics) {
    const sidelane_remote *remote = grant(ALL_RIGHTS);
    OK(sidelane_window_write(window, 8, &(uint64_t){5}, 8));
    OK(sidelane_fetch_add(client.endpoint, remote, 8, 2, 1));
    CHECK(done(1)->value == 5);
    OK(sidelane_compare_swap(client.endpoint, remote, 8, 7, 40, 2));
    CHECK(done(2)->value == 7 && window_holds(8, &(uint64_t){40}, 8));
    FAILS(INVALID, sidelane_fetch_add(client.endpoint, remote, 4, 1, 0));
    sidelane_window_free(window);
}

TEST(the_owner_uses_atomics) {
    uint64_t previous;
    OK(sidelane_window_new(SIZE, ALL_RIGHTS, &window));
    OK(sidelane_window_fetch_add(window, 8, 5, NULL));
    OK(sidelane_window_compare_swap(window, 8, 5, 41, &previous));
    CHECK(previous == 5 && window_holds(8, &(uint64_t){41}, 8));
    sidelane_window_free(window);
}

TEST(bounds_rights_and_revocations_hold) {
    const sidelane_remote *remote = grant(SIDELANE_RIGHT_READ);
    char byte;
    FAILS(OUT_OF_BOUNDS, sidelane_read(client.endpoint, remote, SIZE, 1, 0));
    FAILS(OUT_OF_BOUNDS, sidelane_read(client.endpoint, remote, SIZE_MAX, 2, 0));
    FAILS(OUT_OF_BOUNDS, sidelane_window_read(window, sidelane_window_size(window), &byte, 1));
    FAILS(DENIED, sidelane_write(client.endpoint, remote, 0, "x", 1, 0));
    FAILS(CLOSED, sidelane_read(server.endpoint, remote, 0, 1, 0));
    OK(sidelane_revoke(server.endpoint, window, 9));
    const sidelane_event *revoked = AWAIT(server, REVOKED);
    CHECK(revoked->token == 9 && revoked->status == SIDELANE_OK);
    OK(sidelane_send_window(server.endpoint, server.conn, window, NULL, 0));
    sidelane_window_free(window);
    AWAIT(client, WINDOW);
    FAILS(REVOKED, sidelane_read(client.endpoint, remote, 0, 1, 0));
}

TEST(a_hello_opens_a_window) {
    OK(sidelane_window_new(8, SIDELANE_RIGHT_READ, &window));
    OK(sidelane_window_write(window, 0, "a window", 8));
    sidelane_accept_options options = {.window = window};
    OK(sidelane_connect(client.endpoint, address, &client.conn));
    OK(sidelane_accept_with(server.endpoint, AWAIT(server, REQUEST)->request, &options, sizeof options, &server.conn));
    sidelane_window_free(window);
    OK(sidelane_read(client.endpoint, AWAIT(client, CONNECTED)->remote, 0, 8, 1));
    CHECK(holds(done(1), "a window", 8));
}

static atomic_int releases;

static void release(void *memory) {
    free(memory);
    releases++;
}

TEST(pieces_move_to_and_from_adopted_memory_which_is_released_once) {
    const sidelane_remote *remote = grant(ALL_RIGHTS);
    unsigned char *memory = memcpy(malloc(SIZE), pattern, SIZE);
    sidelane_window *local;
    FAILS(INVALID, sidelane_window_adopt(memory + 1, 8, SIDELANE_RIGHT_ATOMIC, release, memory, &local));
    OK(sidelane_window_adopt(memory, SIZE, 0, release, memory, &local));
    const sidelane_piece out[] = {{.local = 0, .remote = 9000, .size = 5000}, {.local = 7, .remote = 1, .size = 3}};
    OK(sidelane_write_many(client.endpoint, remote, local, out, 2, 1));
    CHECK(AWAIT(client, TRANSFERRED)->token == 1 && window_holds(9000, pattern, 5000) && window_holds(1, pattern + 7, 3));
    OK(sidelane_read_many(client.endpoint, remote, local, &(sidelane_piece){20000, 9000, 5000}, 1, 2));
    CHECK(AWAIT(client, TRANSFERRED)->status == SIDELANE_OK && memcmp(memory + 20000, pattern, 5000) == 0);
    CHECK(releases == 0);
    sidelane_window_free(local);
    sidelane_window_free(window);
    UNTIL(releases == 1);
}
