#include <pthread.h>
#include <unistd.h>

#include "harness.h"

TEST(hellos_and_peers_are_shown_to_both_sides) {
    sidelane_connect_options options = {.hello = "from the client", .hello_size = 15};
    OK(sidelane_connect_with(client.endpoint, address, &options, sizeof options, &client.conn));
    const sidelane_event *request = AWAIT(server, REQUEST);
    CHECK(holds(request, "from the client", 15) && strcmp(request->peer->listener, address) == 0);
    CHECK(request->peer->pid == (is_over("shm") ? getpid() : -1) && !request->peer->certificate);
    sidelane_accept_options answer = {.hello = pattern, .hello_size = SIDELANE_MAX_HELLO};
    OK(sidelane_accept_with(server.endpoint, request->request, &answer, sizeof answer, &server.conn));
    const sidelane_event *connected = AWAIT(client, CONNECTED);
    CHECK(holds(connected, pattern, SIDELANE_MAX_HELLO) && !connected->remote && !connected->peer->listener);
    CHECK(*connected->peer->transport && is_over(connected->peer->transport));
}

static bool ignore_requests(struct side *side, const sidelane_event *event) {
    (void)side;
    return event->type == SIDELANE_EVENT_REQUEST;
}

TEST(a_client_learns_why_it_was_turned_away) {
    OK(sidelane_connect(client.endpoint, address, NULL));
    OK(sidelane_reject(server.endpoint, AWAIT(server, REQUEST)->request, 7, "busy", 4));
    const sidelane_event *closed = AWAIT(client, CLOSED);
    CHECK(closed->status == SIDELANE_ERR_REJECTED && closed->code == 7 && holds(closed, "busy", 4) && *closed->reason);

    sidelane_connect_options options = {.flags = SIDELANE_CONNECT_REFUSE_REDIRECTS};
    OK(sidelane_connect_with(client.endpoint, address, &options, sizeof options, NULL));
    OK(sidelane_redirect(server.endpoint, AWAIT(server, REQUEST)->request, "shm://elsewhere"));
    CHECK(AWAIT(client, CLOSED)->status == SIDELANE_ERR_REDIRECTED);

    server.hook = ignore_requests;
    OK(sidelane_connect(client.endpoint, address, NULL));
    CHECK(AWAIT(client, CLOSED)->status == SIDELANE_ERR_UNAVAILABLE);
}

TEST(a_fallback_is_tried_once_a_listener_is_freed) {
    sidelane_listener *listener, *second;
    OK(sidelane_listen(server.endpoint, free_address, &listener));
    char *gone = strdup(sidelane_listener_address(listener));
    FAILS(ADDRESS_IN_USE, sidelane_listen(client.endpoint, gone, &second));
    sidelane_listener_free(listener);
    sidelane_connect_options options = {.fallbacks = &address, .fallback_count = 1};
    OK(sidelane_connect_with(client.endpoint, gone, &options, sizeof options, &client.conn));
    free(gone);
    const sidelane_event *request = AWAIT(server, REQUEST);
    CHECK(strcmp(request->peer->listener, address) == 0);
}

TEST(a_lost_connection_has_a_successor) {
    sidelane_connect_options options = {.flags = SIDELANE_CONNECT_RECONNECT};
    OK(sidelane_connect_with(client.endpoint, address, &options, sizeof options, &client.conn));
    finish_connecting();
    OK(sidelane_abort(server.endpoint, server.conn));
    CHECK(AWAIT(server, CLOSED)->status == SIDELANE_ERR_ABORTED);
    const sidelane_event *closed = AWAIT(client, CLOSED);
    CHECK(closed->conn == client.conn && closed->status == SIDELANE_ERR_PEER_LOST);
    client.conn = closed->successor;
    OK(sidelane_conn_set_user(client.endpoint, client.conn, &client));
    finish_connecting();
}

/* The new connection must not take the old one's place while that is in use. */
static bool connect_again_and_free_the_user(struct side *side, const sidelane_event *event) {
    void *user;
    if (event->type != SIDELANE_EVENT_CLOSED) return false;
    OK(sidelane_connect(side->endpoint, address, &side->conn));
    OK(sidelane_conn_get_user(side->endpoint, event->conn, &user));
    CHECK(strcmp(user, "mine") == 0);
    free(user);
    return false;
}

TEST(a_connection_keeps_a_pointer_through_its_closed_event) {
    void *user = &user;
    connect_sides();
    OK(sidelane_conn_set_user(client.endpoint, client.conn, strdup("mine")));
    client.hook = connect_again_and_free_the_user;
    OK(sidelane_close(client.endpoint, client.conn));
    CHECK(AWAIT(client, CLOSED)->status == SIDELANE_OK && AWAIT(server, CLOSED)->status == SIDELANE_OK);
    OK(sidelane_conn_get_user(client.endpoint, client.conn, &user));
    CHECK(user == NULL);
}

TEST(a_drain_tells_the_peer_and_ends) {
    connect_sides();
    OK(sidelane_drain(server.endpoint, SIDELANE_FOREVER));
    OK(sidelane_close(client.endpoint, AWAIT(client, DRAINING)->conn));
    AWAIT(server, DRAINED);
}

static void *wake(void *endpoint) {
    OK(sidelane_wake(endpoint));
    return NULL;
}

TEST(another_thread_or_a_timeout_ends_a_wait) {
    pthread_t waker;
    turn();
    OK(sidelane_wait(client.endpoint, 1000));
    int64_t start = now();
    CHECK(pthread_create(&waker, NULL, wake, client.endpoint) == 0);
    OK(sidelane_wait(client.endpoint, PATIENCE));
    CHECK(now() - start < PATIENCE && pthread_join(waker, NULL) == 0);
}
