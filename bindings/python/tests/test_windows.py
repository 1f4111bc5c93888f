"""One-sided work and scattered transfers. The owner's Python code never runs for them."""

import itertools

import numpy
import pytest

import sidelane
from support import MIB, PATIENCE, Pair, pattern, present, wait_until


def opened(pair: Pair, window: sidelane.Window) -> sidelane.RemoteWindow:
    pair[1].send_window(window, header=b"cache")
    return present(pair[0].recv_window(PATIENCE))


def test_reads_writes_and_atomics(pair: Pair) -> None:
    window = sidelane.Window(2 * MIB, write=True, atomic=True)
    remote = opened(pair, window)
    assert (len(remote), remote.header, pair[0].hello_window()) == (2 * MIB, b"cache", None)
    window.write(100, b"owner")
    assert remote.read(100, 5) == b"owner"
    remote.write(MIB, pattern(MIB), notice=7)
    assert pair[1].recv_notice(PATIENCE) == 7 and window.read(MIB, MIB) == pattern(MIB)
    # A window takes atomics from a card or from CPUs, never both.
    second = remote if pair[0].peer.transport == "rdma" else window
    assert [remote.fetch_add(8, 5), second.fetch_add(8, -1)] == [0, 5]
    assert [remote.compare_swap(8, 4, 9), second.compare_swap(8, 4, 1)] == [4, 9]


def test_pieces_move_to_and_from_an_array(pair: Pair) -> None:
    window = sidelane.Window(100 * 64, write=True)
    blocks = numpy.arange(100 * 8).reshape(100, 8)
    window.write(0, blocks)
    remote, array = opened(pair, window), numpy.zeros((50, 8), numpy.int64)
    local = sidelane.Window.adopt(array)
    remote.read_many(local, ((64 * n, 64 * (99 - 2 * n), 64) for n in range(50)))
    assert (array == blocks[::-2]).all()
    remote.write_many(local, numpy.array([[0, 0, 64]]).tolist())
    assert window.read(0, 64) == blocks[99].tobytes()


@pytest.mark.parametrize("size", [9, MIB])
def test_a_window_can_be_written_from_its_own_memory(size: int) -> None:
    for source, offset in ((0, 3), (3, 0)):
        memory, expected = bytearray(pattern(size + 3)), bytearray(pattern(size + 3))
        expected[offset : offset + size] = expected[source : source + size]
        sidelane.Window.adopt(memory).write(offset, memoryview(memory)[source : source + size])
        assert memory == expected


def test_adopted_memory_stays_put_until_its_window_goes(pair: Pair) -> None:
    memory = bytearray(b"private")
    window = sidelane.Window.adopt(memory)
    with pytest.raises(BufferError):
        memory.clear()
    if pair[0].peer.transport == "shm":
        with pytest.raises(PermissionError):
            pair[1].send_window(window)
    else:
        assert opened(pair, window).read(0, 7) == b"private"
        pair[1].endpoint.revoke(window)
    del window

    def can_be_resized() -> bool:
        # A thread of the library's may let go last, which takes effect at Python's next call.
        assert not pair[1].closed
        try:
            memory.clear()
        except BufferError:
            return False
        return True

    wait_until(can_be_resized)


def test_mistakes_change_nothing(pair: Pair) -> None:
    window, local = sidelane.Window(64, atomic=True, write=True), sidelane.Window(64)
    remote, is_rdma = opened(pair, window), pair[0].peer.transport == "rdma"
    for outside in (
        lambda: window.read(0, 1 << 60),
        lambda: window.write(60, b"hello"),
        lambda: remote.read(0, 1 << 60),
        lambda: remote.write(60, b"hello"),
        lambda: remote.write_many(local, [(0, 0, 8), (8, 60, 8)]),
    ):
        with pytest.raises(IndexError):
            outside()
    with pytest.raises(ValueError):
        remote.fetch_add(3, 1)
    with pytest.raises(ValueError):
        remote.read_many(local, [(0, 0)])
    with pytest.raises(PermissionError):
        opened(pair, local).write(0, b"x")
    assert window.read(0, 64) == local.read(0, 64) == bytes(64)
    pair[1].endpoint.revoke(window)
    # A card that refuses a write ends the connection.
    with pytest.raises((PermissionError, ConnectionResetError) if is_rdma else PermissionError):
        remote.write(0, b"x")
    assert window.read(0, 64) == bytes(64)


@pytest.mark.parametrize("address", ["shm"], indirect=True)
def test_an_endless_list_of_pieces_is_refused(pair: Pair) -> None:
    window = sidelane.Window(64)
    with pytest.raises((ValueError, OSError), match="1048576"):
        opened(pair, window).read_many(window, itertools.repeat((0, 0, 1)))
