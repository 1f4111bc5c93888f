"""Calls, and each way in which one ends."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import sidelane
from support import MIB, PATIENCE, Pair, pattern, present, wait_until


def test_calls_from_many_threads_get_their_own_answers(
    pair: Pair, threads: ThreadPoolExecutor
) -> None:
    client, server = pair

    def serve() -> None:
        for call in server.calls():
            call.respond(bytes([call.method]) + bytes(call.request))

    def ask(number: int) -> bool:
        request = pattern(number * 5000)
        return client.call(number, request, PATIENCE) == bytes([number]) + request

    serving = threads.submit(serve)
    assert all(threads.map(ask, range(60)))
    client.close()
    serving.result(PATIENCE)


def test_buffers_and_arrays_are_requests_and_responses(
    pair: Pair, threads: ThreadPoolExecutor
) -> None:
    client, server = pair
    request = client.alloc_array(MIB, "uint8")
    numpy.asarray(request.array())[:] = 2
    calling = threads.submit(client.call, 1, request)
    call = present(server.recv_call(PATIENCE))
    assert call.time_left is None and not call.expired
    call.respond(sidelane.Array(numpy.asarray(call.request.array()) * 0.25))
    assert numpy.asarray(calling.result(PATIENCE).array()).sum() == MIB / 2


def test_a_failure_has_its_code_and_text(pair: Pair, threads: ThreadPoolExecutor) -> None:
    calling = threads.submit(pair[0].call, 1)
    present(pair[1].recv_call(PATIENCE)).fail(404, "no such frame")
    error = pickle.loads(pickle.dumps(calling.exception(PATIENCE)))
    assert isinstance(error, sidelane.CallFailedError)
    assert (error.code, error.text, error.in_doubt) == (404, "no such frame", False)


def test_a_dropped_call_fails(pair: Pair, threads: ThreadPoolExecutor) -> None:
    calling = threads.submit(pair[0].call, 1)
    next(pair[1].calls())
    with pytest.raises(sidelane.CallFailedError, match="dropped"):
        calling.result(PATIENCE)


def test_both_sides_see_a_timeout(pair: Pair) -> None:
    with pytest.raises(sidelane.CallTimeoutError) as raised:
        pair[0].call(1, timeout=0.2)
    assert isinstance(raised.value, TimeoutError) and raised.value.in_doubt
    # The server is spared a call that has expired already.
    pair[0].close()
    for call in pair[1].calls():
        assert call.expired and present(call.time_left) <= 0.2


def test_a_timeout_covers_an_arrays_wait_for_the_pool(
    pair: Pair, threads: ThreadPoolExecutor
) -> None:
    client, server = pair
    array = sidelane.Array(numpy.arange(MIB))
    hoard = client.alloc(12 * MIB)
    error = threads.submit(client.call, 1, array, timeout=0.2).exception(PATIENCE)
    assert isinstance(error, sidelane.CallTimeoutError) and not error.in_doubt
    del hoard
    calling = threads.submit(client.call, 1, array, timeout=PATIENCE)
    call = present(server.recv_call(PATIENCE))
    assert numpy.array_equal(call.request.array(), numpy.arange(MIB))
    call.respond(b"done")
    assert calling.result(PATIENCE) == b"done"


def test_a_lost_connection_says_whether_the_call_may_have_run(
    pair: Pair, threads: ThreadPoolExecutor
) -> None:
    client, server = pair
    calling = threads.submit(client.call, 1, timeout=PATIENCE)
    call = present(server.recv_call(PATIENCE))
    assert 0 < present(call.time_left) <= 1.1 * PATIENCE
    server.abort()
    error = calling.exception(PATIENCE)
    assert isinstance(error, sidelane.CallConnectionError) and error.in_doubt
    wait_until(lambda: client.closed and call.expired)
    with pytest.raises(sidelane.CallConnectionError) as raised:
        client.call(1)
    assert not raised.value.in_doubt
