"""Buffers and messages: nothing is copied, changed after it was sent, or freed under a view."""

import ctypes
import gc
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy
import pytest

import sidelane
from support import MIB, PATIENCE, Pair, fill, pattern, present, python, run


def file_behind(view: Any) -> list[str]:
    """The device, the inode and the offset of a view's first byte."""
    address = numpy.frombuffer(view, numpy.uint8).ctypes.data
    with open("/proc/self/maps") as maps:
        for span, _, offset, *identity in map(str.split, maps):
            start, end = (int(limit, 16) for limit in span.split("-"))
            if start <= address < end:
                return [*identity[:2], str(int(offset, 16) + address - start)]
    raise AssertionError("it is not mapped")


@pytest.mark.parametrize("address", ["shm"], indirect=True)
def test_a_buffer_reaches_its_receiver_with_no_copy(pair: Pair) -> None:
    client, server = pair
    buffer = client.alloc(8 * MIB)
    numpy.frombuffer(buffer, numpy.uint8)[:] = 7
    written = file_behind(buffer)
    client.send(buffer)
    frame = numpy.frombuffer(present(server.recv(timeout=PATIENCE)), numpy.uint8)
    assert (frame == 7).all() and file_behind(frame) == written


@pytest.mark.parametrize("size", [8, MIB])
def test_a_message_is_read_only(pair: Pair, size: int) -> None:
    pair[0].send(bytes(size))
    message = present(pair[1].recv(PATIENCE))
    frame = numpy.frombuffer(message, numpy.uint8)
    assert memoryview(message).readonly and not frame.flags.writeable
    with pytest.raises(ValueError):
        frame.flags.writeable = True
    with pytest.raises(BufferError):
        sidelane.Window.adopt(message)
    with pytest.raises(TypeError):
        pickle.dumps(message)


def test_a_buffer_with_a_view_cannot_be_sent_or_cut(pair: Pair) -> None:
    client, server = pair
    buffer = client.alloc(MIB)
    view = numpy.frombuffer(buffer, numpy.uint8)[:5]
    for use in (client.send, client.endpoint.topic("news").publish, lambda b: client.call(1, b)):
        with pytest.raises(BufferError):
            use(buffer)
    with pytest.raises(BufferError):
        buffer.truncate(5)
    view[:] = list(b"whole")
    del view
    buffer.truncate(5)
    client.send(buffer)
    assert server.recv(PATIENCE) == b"whole"
    for reuse in (memoryview, numpy.asarray, client.send):
        with pytest.raises(ValueError, match="given up"):
            reuse(buffer)


def test_a_buffer_can_be_sent_again_after_a_failure(pair: Pair) -> None:
    client, server = pair
    buffer = client.alloc(MIB)
    memoryview(buffer)[:] = pattern(MIB)
    with pytest.raises(ValueError, match="another endpoint"):
        server.send(buffer)
    client.send(buffer)
    assert server.recv(PATIENCE) == pattern(MIB)


def test_changing_an_object_after_its_send_changes_no_message(pair: Pair) -> None:
    data = bytearray(pattern(MIB))
    pair[0].send(data)
    data[:] = b"resized, so it is not held either"
    assert pair[1].recv(PATIENCE) == pattern(MIB)


@pytest.mark.parametrize("size", [100, MIB])
def test_a_view_outlives_all_else(address: str, size: int) -> None:
    with sidelane.Endpoint() as near, sidelane.Endpoint() as far, far.listen(address) as listener:
        client, server = near.connect(listener.address), listener.accept(PATIENCE)
        client.send(pattern(size))
        received, own = memoryview(present(server.recv(PATIENCE))), memoryview(near.alloc(size))
        own[:] = pattern(size)
        for _ in range(100):
            client.send(bytes(size))
            assert server.recv(PATIENCE) is not None
    del near, far, listener, client, server
    gc.collect()
    assert bytes(received) == bytes(own) == pattern(size)


def test_memory_goes_back_to_the_pool_with_its_last_view(pair: Pair) -> None:
    client, views = pair[0], list[memoryview]()
    assert 1 < fill(lambda: views.append(memoryview(client.alloc(4 * MIB, timeout=0)))) <= 4
    views.pop()
    assert len(client.alloc(4 * MIB, PATIENCE)) == 4 * MIB


@pytest.mark.parametrize("address", ["shm"], indirect=True)
def test_the_addresses_of_python_objects_are_never_taken_for_bytes(pair: Pair) -> None:
    client, server = pair
    window, topic = sidelane.Window(4096, write=True), client.endpoint.topic("news")
    server.send_window(window)
    remote = present(client.recv_window(PATIENCE))
    uses: list[Callable[[Any], object]] = [
        client.send,
        lambda data: client.send(b"", header=data),
        lambda data: client.call(1, data, timeout=0),
        lambda data: window.write(0, data),
        lambda data: remote.write(0, data),
        topic.publish,
        sidelane.Window.adopt,
    ]
    kinds: list[Any] = ["O", "i8,O", "M8[s],O", [("a", [("b", "O", 2)])], [("a:", "O")], "T"]
    holders: list[Any] = [numpy.zeros(2, kind) for kind in kinds]
    holders += [holders[1][["f0"]], memoryview(holders[0]), (ctypes.py_object * 2)()]
    holders.append(numpy.zeros(4, "O")[::2])
    for holder, use in itertools.product(holders, uses):
        with pytest.raises(TypeError, match="Python objects"):
            use(holder)
    harmless: list[Any] = ["M8[s]", [("Odds", "f8")]]
    for plain in (numpy.ones(2, kind) for kind in harmless):
        client.send(plain)
        assert server.recv(PATIENCE) == plain.tobytes()


@pytest.mark.parametrize("source", ["near.alloc(4096)", "client.recv_window().read(0, 4096)"])
def test_an_array_that_has_let_its_view_go_cannot_crash(source: str) -> None:
    code = f"""
        import numpy
        near, listener = sidelane.Endpoint(), sidelane.listen("shm://escaped")
        client, server = near.connect(listener.address), listener.accept()
        server.send_window(sidelane.Window(4096))
        buffer = {source}
        array = numpy.ndarray(4096, numpy.uint8, buffer)
        client.send(buffer)
        server.recv()
        del near, client, buffer
        assert server.recv() is None
        # The library's thread may be the last to let go of a pool.
        for value in range(50):
            array[:] = value
            time.sleep(0.01)
        print(array[-1])
    """
    assert run(python(code)) == "49"
