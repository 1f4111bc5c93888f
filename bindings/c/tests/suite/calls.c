#include "harness.h"

TEST(calls_are_answered_in_any_order) {
    sidelane_call_id small, large;
    connect_sides();
    OK(sidelane_call(client.endpoint, client.conn, 1, "small", 5, SIDELANE_FOREVER, 10, &small));
    OK(sidelane_call_buffer(client.endpoint, client.conn, 2, filled(&client, LARGE), PATIENCE, 20, &large));
    const sidelane_event *first = AWAIT(server, CALL), *second = AWAIT(server, CALL);
    CHECK(first->conn == server.conn && first->method == 1 && holds(first, "small", 5));
    CHECK(second->method == 2 && holds(second, pattern, LARGE));
    OK(sidelane_respond(server.endpoint, second->responder, "two", 3));
    OK(sidelane_respond_buffer(server.endpoint, first->responder, filled(&server, LARGE)));
    first = AWAIT(client, RESPONSE), second = AWAIT(client, RESPONSE);
    CHECK(first->token == 20 && SIDELANE_SAME_ID(first->call, large) && holds(first, "two", 3));
    CHECK(second->token == 10 && SIDELANE_SAME_ID(second->call, small) && holds(second, pattern, LARGE));
    CHECK(first->status == SIDELANE_OK && first->conn == client.conn && !SIDELANE_SAME_ID(small, large));
}

TEST(a_failed_call_has_its_code_and_text) {
    connect_sides();
    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, PATIENCE, 0, NULL));
    OK(sidelane_fail(server.endpoint, AWAIT(server, CALL)->responder, 404, "not h\xe9re"));
    const sidelane_event *response = AWAIT(client, RESPONSE);
    CHECK(response->status == SIDELANE_ERR_FAILED && response->code == 404 && !response->never_sent);
    CHECK(holds(response, "not h\xef\xbf\xbdre", 10) && strstr(response->reason, "not h"));
}

TEST(a_call_ends_by_its_timeout_a_cancel_or_a_close) {
    sidelane_call_id call;
    connect_sides();
    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, SIDELANE_FOREVER, 0, &call));
    sidelane_responder_id responder = AWAIT(server, CALL)->responder;
    OK(sidelane_cancel(client.endpoint, call));
    CHECK(AWAIT(client, RESPONSE)->status == SIDELANE_ERR_CANCELLED);
    const sidelane_event *hint = AWAIT(server, CANCELLED);
    CHECK(SIDELANE_SAME_ID(hint->responder, responder));

    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, SIDELANE_MILLISECONDS(1), 0, NULL));
    CHECK(AWAIT(client, RESPONSE)->status == SIDELANE_ERR_TIMED_OUT);

    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, SIDELANE_FOREVER, 0, NULL));
    OK(sidelane_abort(server.endpoint, server.conn));
    CHECK(AWAIT(client, RESPONSE)->status == SIDELANE_ERR_CLOSED);
}

TEST(a_call_on_a_rejected_connection_was_never_sent) {
    OK(sidelane_connect(client.endpoint, address, &client.conn));
    OK(sidelane_call(client.endpoint, client.conn, 1, NULL, 0, PATIENCE, 0, NULL));
    OK(sidelane_reject(server.endpoint, AWAIT(server, REQUEST)->request, 0, NULL, 0));
    CHECK(AWAIT(client, RESPONSE)->never_sent);
}
