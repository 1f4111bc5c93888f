/* A peer for tests between languages. `build` makes it, and peer.rs is the same in Rust.
 *
 *   peer serve ADDRESS   prints the address that it listens at, and serves until its input ends:
 *                          a message    is sent back, with its header
 *                          method 1     is answered with its body in upper case
 *                          method 2     publishes its body on the topic "news", and has an empty answer
 *                          any other    fails with code 404 and the text "no such method"
 *   peer visit ADDRESS   checks all that of a server, with small and large bodies, and prints "ok"
 */
#include <ctype.h>
#include <poll.h>
#include <sidelane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHOUT = 1, ANNOUNCE = 2, UNKNOWN = 3, NO_SUCH_METHOD = 404, LARGE = 1 << 20 };

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "peer: %s failed: %s\n", what, sidelane_last_error());
    exit(1);
}

#define MUST(call) require((call) >= 0, #call)

static void answer(sidelane_endpoint *endpoint, const sidelane_event *call, sidelane_topic_id news) {
    if (call->method == SHOUT) {
        sidelane_buffer *buffer;
        MUST(sidelane_alloc(endpoint, call->size, &buffer));
        const unsigned char *from = call->data;
        unsigned char *to = sidelane_buffer_mutable_data(buffer);
        for (size_t at = 0; at < call->size; at++) to[at] = (unsigned char)toupper(from[at]);
        MUST(sidelane_respond_buffer(endpoint, call->responder, buffer));
    } else if (call->method == ANNOUNCE) {
        MUST(sidelane_publish(endpoint, news, call->data, call->size, NULL));
        MUST(sidelane_respond(endpoint, call->responder, NULL, 0));
    } else {
        MUST(sidelane_fail(endpoint, call->responder, NO_SUCH_METHOD, "no such method"));
    }
}

static void on_server_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *news) {
    if (event->type == SIDELANE_EVENT_REQUEST) {
        MUST(sidelane_accept(endpoint, event->request, NULL));
    } else if (event->type == SIDELANE_EVENT_MESSAGE) {
        MUST(sidelane_send_with_header(endpoint, event->conn, event->header, event->header_size, event->data,
                                       event->size));
    } else if (event->type == SIDELANE_EVENT_CALL) {
        answer(endpoint, event, *(sidelane_topic_id *)news);
    }
}

static void serve(sidelane_endpoint *endpoint, const char *address) {
    sidelane_topic_id news;
    sidelane_listener *listener;
    MUST(sidelane_topic_open(endpoint, "news", &news));
    MUST(sidelane_listen(endpoint, address, &listener));
    puts(sidelane_listener_address(listener));
    fflush(stdout);
    struct pollfd watched[] = {{.fd = 0, .events = POLLIN}, {.fd = sidelane_fd(endpoint), .events = POLLIN}};
    while (!watched[0].revents) {
        MUST(sidelane_poll(endpoint, on_server_event, &news));
        if (sidelane_prepare_sleep(endpoint) == 1) poll(watched, 2, -1);
    }
    sidelane_listener_free(listener);
}

/* Each step of a visit sends one body, and waits for what must come of it. */
typedef struct {
    const char *body, *upper;
    size_t size;
    uint64_t sequence;
    int awaited;
} visit;

static bool holds(const sidelane_event *event, const char *bytes, size_t size) {
    return event->size == size && (size == 0 || memcmp(event->data, bytes, size) == 0);
}

static void on_visitor_event(sidelane_endpoint *endpoint, const sidelane_event *event, void *user) {
    (void)endpoint;
    visit *step = user;
    switch (event->type) {
    case SIDELANE_EVENT_SUBSCRIBED:
        step->sequence = event->sequence;
        break;
    case SIDELANE_EVENT_MESSAGE:
        require(holds(event, step->body, step->size), "the echo");
        break;
    case SIDELANE_EVENT_PUBLISHED:
        require(holds(event, step->body, step->size) && event->sequence == step->sequence++, "the topic");
        break;
    case SIDELANE_EVENT_RESPONSE:
        if (event->token == UNKNOWN) {
            require(event->status == SIDELANE_ERR_FAILED && event->code == NO_SUCH_METHOD, "the unknown method");
        } else {
            require(event->status == SIDELANE_OK, event->reason);
            require(holds(event, step->upper, event->token == SHOUT ? step->size : 0), "the response");
        }
        break;
    default:
        require(event->type != SIDELANE_EVENT_CLOSED && event->type != SIDELANE_EVENT_UNSUBSCRIBED, event->reason);
        return;
    }
    step->awaited--;
}

static void await(sidelane_endpoint *endpoint, visit *step, int events) {
    for (step->awaited = events; step->awaited > 0;) {
        MUST(sidelane_wait(endpoint, SIDELANE_FOREVER));
        MUST(sidelane_poll(endpoint, on_visitor_event, step));
    }
}

static void pay_visit(sidelane_endpoint *endpoint, const char *address) {
    static char body[LARGE], upper[LARGE];
    for (size_t at = 0; at < LARGE; at++) body[at] = (char)('a' + at % 26), upper[at] = (char)('A' + at % 26);
    visit step = {.body = body, .upper = upper};
    sidelane_conn_id conn;
    MUST(sidelane_connect(endpoint, address, &conn));
    MUST(sidelane_subscribe(endpoint, conn, "news", SIDELANE_LAG_HOLD, NULL));
    await(endpoint, &step, 1);
    for (step.size = 32; step.size <= LARGE; step.size *= 32) {
        MUST(sidelane_send(endpoint, conn, body, step.size));
        await(endpoint, &step, 1);
        for (uint32_t method = SHOUT; method <= UNKNOWN; method++) {
            MUST(sidelane_call(endpoint, conn, method, body, step.size, SIDELANE_SECONDS(60), method, NULL));
            await(endpoint, &step, method == ANNOUNCE ? 2 : 1);
        }
    }
    puts("ok");
}

int main(int count, char **words) {
    bool serves = count == 3 && strcmp(words[1], "serve") == 0;
    if (!serves && (count != 3 || strcmp(words[1], "visit") != 0)) {
        fputs("usage: peer serve|visit ADDRESS\n", stderr);
        return 2;
    }
    sidelane_config *config;
    sidelane_endpoint *endpoint;
    MUST(sidelane_config_from_env(&config));
    MUST(sidelane_config_set(config, "workers.idle", "sleep"));
    MUST(sidelane_endpoint_new(config, &endpoint));
    sidelane_config_free(config);
    (serves ? serve : pay_visit)(endpoint, words[2]);
    MUST(sidelane_endpoint_free(endpoint));
}
