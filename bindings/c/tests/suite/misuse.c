#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

static void ignore(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    (void)endpoint, (void)event, (void)user;
}

#define REFUSES(name, call) (FAILS(INVALID, call), SAYS("`" name "` is NULL"))

/* `agree.py` tries each function with nothing but nulls. Here the first arguments are good. */
TEST(a_null_argument_is_named_and_nothing_is_taken) {
    sidelane_endpoint *endpoint = client.endpoint;
    sidelane_window *window;
    sidelane_topic_id topic;
    sidelane_stats *stats;
    sidelane_runtime *runtime;
    sidelane_buffer *buffer = filled(&client, 8);
    OK(sidelane_window_new(8, SIDELANE_RIGHT_READ | SIDELANE_RIGHT_WRITE, &window));
    OK(sidelane_topic_open(endpoint, "topic", &topic));
    OK(sidelane_endpoint_stats(endpoint, &stats));
    sidelane_connect_options options = {.window = window};
    OK(sidelane_connect_with(endpoint, address, &options, sizeof options, &client.conn));
    sidelane_conn_id conn = client.conn;

    sidelane_request_id request = AWAIT(server, REQUEST)->request;
    REFUSES("options", sidelane_accept_with(server.endpoint, request, NULL, 24, NULL));
    REFUSES("data", sidelane_reject(server.endpoint, request, 0, NULL, 1));
    REFUSES("address", sidelane_redirect(server.endpoint, request, NULL));
    OK(sidelane_accept(server.endpoint, request, &server.conn));
    const sidelane_remote *remote = AWAIT(server, CONNECTED)->remote;
    OK(sidelane_call(endpoint, conn, 1, NULL, 0, PATIENCE, 0, NULL));
    sidelane_responder_id responder = AWAIT(server, CALL)->responder;

    REFUSES("key", sidelane_config_set(config, NULL, "1"));
    REFUSES("value", sidelane_config_set(config, "pool.size", NULL));
    REFUSES("toml", sidelane_config_to_toml(config, NULL));
    REFUSES("endpoint", sidelane_endpoint_new(config, NULL));
    REFUSES("on_event", sidelane_poll(endpoint, NULL, NULL));
    REFUSES("address", sidelane_listen(endpoint, NULL, NULL));
    REFUSES("address", sidelane_connect(endpoint, NULL, NULL));
    options = (sidelane_connect_options){.hello_size = 1};
    REFUSES("hello", sidelane_connect_with(endpoint, address, &options, sizeof options, NULL));
    options = (sidelane_connect_options){.fallback_count = 1};
    REFUSES("fallbacks", sidelane_connect_with(endpoint, address, &options, sizeof options, NULL));
    REFUSES("user", sidelane_conn_get_user(endpoint, conn, NULL));
    REFUSES("data", sidelane_send(endpoint, conn, NULL, 1));
    REFUSES("header", sidelane_send_with_header(endpoint, conn, NULL, 1, NULL, 0));
    REFUSES("header", sidelane_send_buffer_with_header(endpoint, conn, NULL, 1, buffer));
    REFUSES("buffer", sidelane_send_buffer(endpoint, conn, NULL));
    REFUSES("buffer", sidelane_alloc(endpoint, 1, NULL));
    REFUSES("event", sidelane_keep(endpoint, NULL, &buffer));
    REFUSES("other", sidelane_buffer_share(buffer, NULL));
    REFUSES("data", sidelane_call(endpoint, conn, 1, NULL, 1, 0, 0, NULL));
    REFUSES("buffer", sidelane_call_buffer(endpoint, conn, 1, NULL, 0, 0, NULL));
    REFUSES("data", sidelane_respond(server.endpoint, responder, NULL, 1));
    REFUSES("buffer", sidelane_respond_buffer(server.endpoint, responder, NULL));
    REFUSES("text", sidelane_fail(server.endpoint, responder, 1, NULL));
    REFUSES("name", sidelane_topic_open(endpoint, NULL, &topic));
    REFUSES("topic", sidelane_topic_open(endpoint, "other", NULL));
    REFUSES("data", sidelane_publish(endpoint, topic, NULL, 1, NULL));
    REFUSES("buffer", sidelane_publish_buffer(endpoint, topic, NULL, NULL));
    REFUSES("name", sidelane_subscribe(endpoint, conn, NULL, SIDELANE_LAG_HOLD, NULL));
    REFUSES("memory", sidelane_window_adopt(NULL, 8, 0, NULL, NULL, &window));
    REFUSES("into", sidelane_window_read(window, 0, NULL, 1));
    REFUSES("data", sidelane_window_write(window, 0, NULL, 1));
    REFUSES("window", sidelane_send_window(endpoint, conn, NULL, NULL, 0));
    REFUSES("window", sidelane_revoke(endpoint, NULL, 0));
    REFUSES("copy", sidelane_remote_copy(remote, NULL));
    REFUSES("remote", sidelane_read(server.endpoint, NULL, 0, 1, 0));
    REFUSES("data", sidelane_write(server.endpoint, remote, 0, NULL, 1, 0));
    REFUSES("buffer", sidelane_write_buffer(server.endpoint, remote, 0, NULL, 0));
    REFUSES("local", sidelane_read_many(server.endpoint, remote, NULL, NULL, 0, 0));
    REFUSES("pieces", sidelane_write_many(server.endpoint, remote, window, NULL, 1, 0));
    REFUSES("handler->event", sidelane_runtime_start(config, &(sidelane_handler){0}, sizeof(sidelane_handler), NULL, &runtime));
    REFUSES("runtime", sidelane_runtime_start(config, &(sidelane_handler){.event = ignore}, sizeof(sidelane_handler), NULL, NULL));
    REFUSES("key", sidelane_stats_get(stats, 0, NULL, &(uint64_t){0}));
    REFUSES("text", sidelane_stats_to_json(stats, NULL));

    OK(sidelane_topic_open(endpoint, "other", &topic));
    CHECK(sidelane_buffer_mutable_data(buffer));
    OK(sidelane_send_buffer(endpoint, conn, buffer));
    CHECK(holds(AWAIT(server, MESSAGE), pattern, 8));
    sidelane_stats_free(stats);
    sidelane_window_free(window);
}

TEST(absurd_numbers_are_refused) {
    sidelane_window *window;
    sidelane_topic_id topic;
    connect_sides();
    FAILS(INVALID, sidelane_send(client.endpoint, client.conn, pattern, SIZE_MAX));
    FAILS(INVALID, sidelane_wait(client.endpoint, -2));
    FAILS(INVALID, sidelane_subscribe(client.endpoint, client.conn, "topic", 4, NULL));
    FAILS(INVALID, sidelane_window_new(0, 0, &window));
    FAILS(UNSUPPORTED, sidelane_window_new(8, 1 << 20, &window));
    int status = sidelane_window_new(SIZE_MAX, 0, &window);
    CHECK(status < 0 && status != SIDELANE_ERR_INTERNAL);
    const sidelane_topic_options absurd[] = {{.backlog = SIZE_MAX}, {.history = SIZE_MAX}};
    for (int at = 0; at < 2; at++) {
        status = sidelane_topic_open_with(client.endpoint, at ? "a" : "b", &absurd[at], sizeof *absurd, &topic);
        CHECK(status != SIDELANE_ERR_INTERNAL);
        if (status == SIDELANE_OK) OK(sidelane_publish(client.endpoint, topic, NULL, 0, NULL));
    }
    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, INT64_MAX, 0, NULL));
    AWAIT(server, CALL);
    OK(sidelane_drain(client.endpoint, INT64_MAX));
    CHECK(strcmp(sidelane_strerror(SIDELANE_ERR_OTHER), sidelane_strerror(12345)) != 0);
}

/* Uses the bits as each kind of id. */
static void check_names_nothing(struct side *side, uint64_t first, uint64_t second) {
    sidelane_endpoint *endpoint = side->endpoint;
    sidelane_buffer *buffer = filled(side, 8);
    FAILS(CLOSED, sidelane_send(endpoint, first, "x", 1));
    FAILS(CLOSED, sidelane_send_buffer(endpoint, first, buffer));
    FAILS(CLOSED, sidelane_call(endpoint, first, 1, NULL, 0, PATIENCE, 0, NULL));
    FAILS(CLOSED, sidelane_subscribe(endpoint, first, "topic", SIDELANE_LAG_HOLD, NULL));
    FAILS(CLOSED, sidelane_pause(endpoint, first));
    FAILS(CLOSED, sidelane_resume(endpoint, first));
    FAILS(CLOSED, sidelane_close(endpoint, first));
    FAILS(CLOSED, sidelane_abort(endpoint, first));
    FAILS(CLOSED, sidelane_conn_set_user(endpoint, first, NULL));
    FAILS(CLOSED, sidelane_accept(endpoint, first, NULL));
    FAILS(CLOSED, sidelane_defer(endpoint, first));
    FAILS(CLOSED, sidelane_cancel(endpoint, (sidelane_call_id){{first, second}}));
    FAILS(CLOSED, sidelane_respond(endpoint, (sidelane_responder_id){{first, second}}, "x", 1));
    FAILS(CLOSED, sidelane_respond_buffer(endpoint, (sidelane_responder_id){{first, second}}, buffer));
    FAILS(CLOSED, sidelane_fail(endpoint, (sidelane_responder_id){{first, second}}, 1, ""));
    FAILS(CLOSED, sidelane_publish(endpoint, (sidelane_topic_id){{first, second}}, "x", 1, NULL));
    FAILS(CLOSED, sidelane_publish_buffer(endpoint, (sidelane_topic_id){{first, second}}, buffer, NULL));
    FAILS(CLOSED, sidelane_topic_close(endpoint, (sidelane_topic_id){{first, second}}));
    FAILS(CLOSED, sidelane_unsubscribe(endpoint, (sidelane_subscription_id){{first, second}}));
    sidelane_buffer_free(buffer);
}

TEST(ids_that_are_stale_foreign_or_made_up_name_nothing) {
    sidelane_topic_id topic, newer;
    sidelane_call_id call;
    sidelane_subscription_id subscription;
    connect_sides();
    OK(sidelane_topic_open(server.endpoint, "topic", &topic));
    OK(sidelane_topic_open(client.endpoint, "topic", &newer));
    OK(sidelane_subscribe(client.endpoint, client.conn, "topic", SIDELANE_LAG_HOLD, &subscription));
    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, PATIENCE, 0, &call));
    sidelane_responder_id responder = AWAIT(server, CALL)->responder;
    check_names_nothing(&server, call.bits[0], call.bits[1]);
    check_names_nothing(&client, responder.bits[0], responder.bits[1]);
    check_names_nothing(&client, topic.bits[0], topic.bits[1]);

    OK(sidelane_topic_close(server.endpoint, topic));
    OK(sidelane_close(client.endpoint, client.conn));
    AWAIT(client, CLOSED);
    AWAIT(server, CLOSED);
    /* These take the places of the old ones. */
    connect_sides();
    OK(sidelane_topic_open(server.endpoint, "topic", &newer));
    check_names_nothing(&client, call.bits[0], call.bits[1]);
    check_names_nothing(&client, subscription.bits[0], subscription.bits[1]);
    check_names_nothing(&server, responder.bits[0], responder.bits[1]);
    check_names_nothing(&server, topic.bits[0], topic.bits[1]);
    check_names_nothing(&server, 0, 0);
    check_names_nothing(&server, UINT64_MAX, UINT64_MAX);
    for (uint64_t bit = 1; bit; bit <<= 1) {
        if (bit != server.conn) check_names_nothing(&server, bit, bit | UINT64_C(1) << 50);
    }
    OK(sidelane_send(server.endpoint, server.conn, "well", 4));
    CHECK(holds(AWAIT(client, MESSAGE), "well", 4));
}

TEST(a_request_is_answered_once) {
    OK(sidelane_connect(client.endpoint, address, &client.conn));
    sidelane_request_id request = AWAIT(server, REQUEST)->request;
    FAILS(CLOSED, sidelane_accept(client.endpoint, request, NULL));
    OK(sidelane_accept(server.endpoint, request, &server.conn));
    FAILS(CLOSED, sidelane_reject(server.endpoint, request, 0, NULL, 0));
    SAYS("request");
}

TEST(options_from_a_later_header_work_unless_they_use_what_is_new) {
    struct {
        sidelane_connect_options known;
        uint64_t added;
    } later = {.known = {.hello = "later", .hello_size = 5}, .added = 1};
    FAILS(UNSUPPORTED, sidelane_connect_with(client.endpoint, address, &later.known, sizeof later, NULL));
    later.added = 0, later.known.flags = 1u << 30;
    FAILS(UNSUPPORTED, sidelane_connect_with(client.endpoint, address, &later.known, sizeof later, NULL));
    later.known.flags = 0;
    FAILS(INVALID, sidelane_connect_with(client.endpoint, address, &later.known, sizeof(void *), NULL));
    SAYS("sizeof");
    OK(sidelane_connect_with(client.endpoint, address, &later.known, sizeof later, &client.conn));
    CHECK(holds(AWAIT(server, REQUEST), "later", 5));
}

static sidelane_buffer *kept;

static bool overstep(struct side *side, const sidelane_event *event) {
    FAILS(INVALID, sidelane_poll(side->endpoint, ignore, NULL));
    SAYS("callback");
    FAILS(INVALID, sidelane_wait(side->endpoint, 0));
    FAILS(INVALID, sidelane_prepare_sleep(side->endpoint));
    FAILS(INVALID, sidelane_endpoint_free(side->endpoint));
    if (event->type != SIDELANE_EVENT_MESSAGE) return false;
    /* The message outlasts its connection. */
    OK(sidelane_abort(side->endpoint, event->conn));
    OK(sidelane_keep(side->endpoint, event, &kept));
    return false;
}

TEST(a_callback_cannot_poll_or_free_its_endpoint) {
    server.hook = overstep;
    connect_sides();
    OK(sidelane_send(client.endpoint, client.conn, pattern, LARGE));
    AWAIT(server, CLOSED);
    CHECK(memcmp(sidelane_buffer_data(kept), pattern, LARGE) == 0);
    sidelane_buffer_free(kept);
}

/* Unlike a Rust program, this one does not ignore SIGPIPE. */
TEST(sending_to_a_peer_that_has_gone_raises_no_signal) {
    connect_sides();
    OK(sidelane_abort(server.endpoint, server.conn));
    OK(sidelane_endpoint_free(server.endpoint));
    server.endpoint = NULL;
    while (sidelane_send(client.endpoint, client.conn, pattern, 2000) == SIDELANE_OK) OK(sidelane_flush(client.endpoint));
    CHECK(AWAIT(client, CLOSED)->status == SIDELANE_ERR_PEER_LOST);
}

TEST(a_forked_child_gets_errors_and_harms_nothing) {
    int status;
    connect_sides();
    pid_t child = fork();
    if (child == 0) {
        FAILS(FORKED, sidelane_send(client.endpoint, client.conn, "x", 1));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(sidelane_send(client.endpoint, client.conn, "parent", 6));
    CHECK(holds(AWAIT(server, MESSAGE), "parent", 6));
}
