"""Publishing and subscribing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import MIB, PATIENCE, Pair, fill, pattern, present, wait_until


def test_each_subscriber_gets_all_until_the_topic_ends(pair: Pair) -> None:
    client, server = pair
    bodies = [b"small", pattern(MIB), b""]
    with server.endpoint.topic("news") as topic:
        subscriptions = [client.subscribe("news") for _ in range(2)]
        assert topic.subscribers == 2
        published = [(topic.publish(body), body) for body in bodies]
    for subscription in subscriptions:
        assert [(message.sequence, bytes(message)) for message in subscription] == published
    with pytest.raises(ValueError, match="closed"):
        topic.publish(b"late")


def test_a_slow_subscriber_holds_the_publisher_back(pair: Pair) -> None:
    topic = pair[1].endpoint.topic("news", backlog=4)
    subscription = pair[0].subscribe("news")
    sent = fill(lambda: topic.publish(bytes(1000), timeout=0.1))
    sequences = [present(present(subscription.recv(PATIENCE)).sequence) for _ in range(sent)]
    assert sequences == list(range(sequences[0], sequences[0] + sent)) and not subscription.missed


def test_one_that_skips_knows_how_many(pair: Pair) -> None:
    with pair[1].endpoint.topic("news", backlog=4, may_hold=False) as topic:
        with pytest.raises(PermissionError):
            pair[0].subscribe("news")
        subscription = pair[0].subscribe("news", lag="skip")
        last = [topic.publish(bytes(1000), timeout=0) for _ in range(3000)][-1]
        received = 1
        while present(subscription.recv(PATIENCE)).sequence != last:
            received += 1
    assert 0 < subscription.missed == 3000 - received


def test_a_late_subscriber_starts_in_the_history(pair: Pair) -> None:
    topic = pair[1].endpoint.topic("news", history=8)
    sequences = [topic.publish(body) for body in (b"a", b"b", b"c")]
    assert pair[0].subscribe("news", start="latest").recv(PATIENCE) == b"c"
    assert pair[0].subscribe("news", start=sequences[1]).recv(PATIENCE) == b"b"


def test_a_missing_topic_is_an_error_or_is_waited_for(
    pair: Pair, threads: ThreadPoolExecutor
) -> None:
    with pytest.raises(LookupError):
        pair[0].subscribe("news")
    subscribing = threads.submit(pair[0].subscribe, "news", wait=True)
    topic = pair[1].endpoint.topic("news")
    with subscribing.result(PATIENCE) as subscription:
        receiving = threads.submit(subscription.recv)
    assert receiving.result(PATIENCE) is None
    wait_until(lambda: topic.subscribers == 0)
