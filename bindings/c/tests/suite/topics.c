#include "harness.h"

TEST(a_subscriber_gets_what_is_published_until_the_topic_closes) {
    sidelane_topic_id topic;
    sidelane_subscription_id subscription;
    uint64_t sequence;
    connect_sides();
    OK(sidelane_topic_open(server.endpoint, "prices", &topic));
    OK(sidelane_subscribe(client.endpoint, client.conn, "prices", SIDELANE_LAG_HOLD, &subscription));
    const sidelane_event *joined = AWAIT(server, JOINED);
    CHECK(joined->conn == server.conn && SIDELANE_SAME_ID(joined->topic, topic) && AWAIT(client, SUBSCRIBED)->sequence == 1);
    OK(sidelane_publish(server.endpoint, topic, "one", 3, NULL));
    OK(sidelane_publish_buffer(server.endpoint, topic, filled(&server, LARGE), &sequence));
    OK(sidelane_topic_close(server.endpoint, topic));
    const sidelane_event *first = AWAIT(client, PUBLISHED), *second = AWAIT(client, PUBLISHED);
    CHECK(first->sequence == 1 && holds(first, "one", 3) && SIDELANE_SAME_ID(first->subscription, subscription));
    CHECK(second->sequence == 2 && sequence == 2 && holds(second, pattern, LARGE));
    CHECK(AWAIT(client, UNSUBSCRIBED)->status == SIDELANE_OK);
    FAILS(CLOSED, sidelane_unsubscribe(client.endpoint, subscription));
}

static void subscribe(int lag, sidelane_subscribe_options options) {
    OK(sidelane_subscribe_with(client.endpoint, client.conn, "prices", lag, &options, sizeof options, NULL));
}

TEST(a_subscription_can_wait_for_its_topic_and_start_in_its_history) {
    sidelane_topic_id topic;
    connect_sides();
    subscribe(SIDELANE_LAG_SKIP, (sidelane_subscribe_options){.flags = SIDELANE_SUBSCRIBE_WAIT_FOR_TOPIC});
    subscribe(SIDELANE_LAG_SKIP, (sidelane_subscribe_options){0});
    CHECK(AWAIT(client, UNSUBSCRIBED)->status == SIDELANE_ERR_NO_SUCH_TOPIC);
    sidelane_topic_options options = {.flags = SIDELANE_TOPIC_REFUSE_HOLD, .history = 2};
    OK(sidelane_topic_open_with(server.endpoint, "prices", &options, sizeof options, &topic));
    const sidelane_event *subscribed = AWAIT(client, SUBSCRIBED);
    OK(sidelane_unsubscribe(client.endpoint, subscribed->subscription));
    CHECK(AWAIT(server, LEFT)->status == SIDELANE_OK && AWAIT(client, UNSUBSCRIBED)->status == SIDELANE_OK);
    for (size_t size = 1; size <= 5; size++) OK(sidelane_publish(server.endpoint, topic, pattern, size, NULL));

    subscribe(SIDELANE_LAG_HOLD, (sidelane_subscribe_options){0});
    CHECK(AWAIT(client, UNSUBSCRIBED)->status == SIDELANE_ERR_DENIED);
    subscribe(SIDELANE_LAG_LATEST, (sidelane_subscribe_options){.flags = SIDELANE_SUBSCRIBE_START_AT_LATEST});
    CHECK(holds(AWAIT(client, PUBLISHED), pattern, 5));
    subscribe(SIDELANE_LAG_SKIP, (sidelane_subscribe_options){.start_at = 2, .instance = subscribed->value});
    const sidelane_event *missed = AWAIT(client, MISSED);
    CHECK(missed->sequence == 2 && missed->value == 2 && AWAIT(client, PUBLISHED)->sequence == 4);
}

static sidelane_topic_id open_with_paused_subscriber(int lag) {
    sidelane_topic_id topic;
    sidelane_topic_options options = {.backlog = 4};
    connect_sides();
    OK(sidelane_topic_open_with(server.endpoint, "prices", &options, sizeof options, &topic));
    subscribe(lag, (sidelane_subscribe_options){0});
    AWAIT(client, SUBSCRIBED);
    OK(sidelane_pause(client.endpoint, client.conn));
    return topic;
}

TEST(a_slow_subscriber_holds_the_topic_back) {
    sidelane_topic_id topic = open_with_paused_subscriber(SIDELANE_LAG_HOLD);
    while (sidelane_publish(server.endpoint, topic, pattern, 2000, NULL) == SIDELANE_OK) {}
    FAILS(FULL, sidelane_publish(server.endpoint, topic, pattern, 2000, NULL));
    OK(sidelane_resume(client.endpoint, client.conn));
    const sidelane_event *ready = AWAIT(server, TOPIC_READY);
    CHECK(SIDELANE_SAME_ID(ready->topic, topic));
}

TEST(a_slow_subscriber_is_disconnected) {
    sidelane_topic_id topic = open_with_paused_subscriber(SIDELANE_LAG_DISCONNECT);
    for (int count = 0; count < 2000; count++) OK(sidelane_publish(server.endpoint, topic, pattern, 2000, NULL));
    CHECK(AWAIT(server, LEFT)->status == SIDELANE_ERR_TOO_SLOW);
}
