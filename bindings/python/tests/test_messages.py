"""Connecting, sending, receiving and closing."""

import array
import errno
import math
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pytest

import sidelane
from support import MIB, PATIENCE, Pair, fill, pattern, present, wait_until


@pytest.mark.parametrize("size", [0, 1, 2048, 2049, 3 * MIB])
def test_a_message_arrives_whole_with_its_header(pair: Pair, size: int) -> None:
    client, server = pair
    client.send(pattern(size), header=b"first")
    message = present(server.recv(PATIENCE))
    assert (bytes(message), len(message), message.header) == (pattern(size), size, b"first")
    assert message == pattern(size) and message != b"other" and message.sequence is None


def test_any_bytes_like_object_can_be_sent(pair: Pair) -> None:
    client, server = pair
    data = pattern(64)
    matrix = numpy.frombuffer(data, numpy.int32).reshape(4, 4)
    kinds = bytearray(data), memoryview(data), array.array("q", data), pyarrow.py_buffer(data)
    for kind in (*kinds, matrix):
        client.send(kind)
        server.send(present(server.recv(PATIENCE)))
        assert client.recv(PATIENCE) == data


def test_a_long_copy_is_whole_wherever_it_starts_and_ends(pair: Pair) -> None:
    client, server = pair
    data = memoryview(pattern(4 * MIB + 200))
    for part in (data[: 4 * MIB], data[1:], data[16:-9]):
        client.send(part)
        assert server.recv(PATIENCE) == part
    # The second row starts at an odd address in the pool.
    rows = numpy.broadcast_to(data[1:], (2, len(data) - 1))
    client.send(sidelane.Array(rows))
    assert (numpy.asarray(present(server.recv(PATIENCE)).array()) == rows).all()


def test_a_graceful_close_comes_after_every_message(pair: Pair) -> None:
    client, server = pair
    with client:
        client.send(b"small")
        client.send(pattern(MIB))
    assert list(map(bytes, server)) == [b"small", pattern(MIB)]
    assert server.recv() is None and server.closed and client.closed
    with pytest.raises(BrokenPipeError):
        client.send(b"late")
    client.close()


def test_an_exception_in_a_with_block_is_no_clean_end_for_the_peer(pair: Pair) -> None:
    client, server = pair
    with pytest.raises(KeyError), client:
        raise KeyError
    with server, pytest.raises(ConnectionResetError):
        server.recv(PATIENCE)


def test_a_dropped_connection_closes(address: str) -> None:
    with sidelane.listen(address) as listener:
        sidelane.connect(listener.address).send(b"last")
        assert list(map(bytes, listener.accept(PATIENCE))) == [b"last"]


@pytest.mark.parametrize("size", [2000, MIB])
def test_a_timeout_loses_nothing(pair: Pair, size: int) -> None:
    client, server = pair
    for timeout in (0, -1, 0.02):
        with pytest.raises(TimeoutError) as raised:
            server.recv(timeout)
        assert raised.value.errno is None
    sent = fill(lambda: client.send(pattern(size), timeout=0.1))
    assert sent > 0 and all(server.recv(PATIENCE) == pattern(size) for _ in range(sent))
    client.send(b"next")
    assert server.recv(math.inf) == b"next"


def test_threads_share_a_connection(pair: Pair, threads: ThreadPoolExecutor) -> None:
    client, server = pair

    def send(first: int) -> None:
        for number in range(first, first + 500):
            client.send(number.to_bytes(4))

    readers = [threads.submit(lambda: list(map(int.from_bytes, server))) for _ in range(4)]
    list(threads.map(send, range(0, 2000, 500)))
    client.close()
    assert sorted(n for reader in readers for n in reader.result(PATIENCE)) == list(range(2000))


@pytest.mark.parametrize("spin", [0, 0.0001, math.inf])
def test_round_trips_with_each_way_to_wait(
    address: str, spin: float, threads: ThreadPoolExecutor
) -> None:
    with sidelane.Endpoint(spin=spin) as endpoint, sidelane.listen(address) as listener:
        client, server = endpoint.connect(listener.address), listener.accept(PATIENCE)

        def echo() -> None:
            for message in server:
                server.send(message)

        echoing = threads.submit(echo)
        for number in range(300):
            client.send(number.to_bytes(2))
            assert client.recv(PATIENCE) == number.to_bytes(2)
    echoing.result(PATIENCE)


def test_closing_ends_other_threads_waits(address: str, threads: ThreadPoolExecutor) -> None:
    with sidelane.Endpoint() as endpoint:
        listener = endpoint.listen(address)
        client, server = sidelane.connect(listener.address), listener.accept(PATIENCE)
        accepting, receiving = threads.submit(list, listener), threads.submit(server.recv)
        listener.close()
        assert accepting.result(PATIENCE) == []
        with pytest.raises(OSError, match="the listener is closed"):
            listener.accept()
    assert isinstance(receiving.exception(PATIENCE), BrokenPipeError)
    assert client.recv(PATIENCE) is None
    with pytest.raises(BrokenPipeError):
        endpoint.connect(listener.address)


def test_a_client_that_was_never_accepted_is_aborted(address: str) -> None:
    with sidelane.listen(address) as listener:
        client = sidelane.connect(listener.address)
    with pytest.raises(ConnectionError):
        client.recv(PATIENCE)


def test_the_default_endpoint_starts_again_after_a_close(address: str) -> None:
    sidelane.Endpoint.default().close()
    with sidelane.listen(address) as listener, sidelane.connect(listener.address) as client:
        assert not client.closed and "sidelane_" in client.endpoint.metrics()


def test_auto_says_who_the_peer_is() -> None:
    with sidelane.listen("auto://127.0.0.1:0") as listener:
        client = sidelane.connect(listener.address, hello=b"camera")
        peer = listener.accept(PATIENCE).peer
    assert client.peer.transport == peer.transport == "shm"
    assert (peer.hello, peer.pid, peer.uid) == (b"camera", os.getpid(), os.getuid())


def test_a_client_can_wait_for_its_server(threads: ThreadPoolExecutor) -> None:
    with pytest.raises(ConnectionRefusedError):
        sidelane.connect("shm://late")
    connecting = threads.submit(sidelane.connect, "shm://late", wait=PATIENCE)
    wait_until(connecting.running)
    with sidelane.listen("shm://late") as listener:
        listener.accept(PATIENCE).send(b"here")
        assert connecting.result(PATIENCE).recv(PATIENCE) == b"here"


def test_tls_checks_the_server(tmp_path: Path) -> None:
    for name in ("server", "other"):
        command = f"""openssl req -x509 -noenc -newkey ed25519 -subj /CN={name}
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
            -keyout {name}.key -out {name}.pem"""
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "server.toml").write_text("[tls]\ncertificate = 'server.pem'\nkey = 'server.key'")
    with sidelane.Endpoint(file=tmp_path / "server.toml").listen("tls://127.0.0.1:0") as listener:
        trusting = sidelane.Endpoint({"tls.authority": str(tmp_path / "server.pem")})
        client = trusting.connect(listener.address)
        client.send(b"secret")
        assert listener.accept(PATIENCE).recv(PATIENCE) == b"secret" and client.peer.certificate
        wary = sidelane.Endpoint({"tls.authority": str(tmp_path / "other.pem")})
        with pytest.raises(ConnectionRefusedError):
            wary.connect(listener.address)


def test_an_address_in_use_has_its_errno(address: str) -> None:
    with sidelane.listen(address) as listener, pytest.raises(OSError) as raised:
        sidelane.listen(listener.address)
    assert raised.value.errno == errno.EADDRINUSE


def test_bad_arguments_get_pythons_errors_and_do_no_harm(pair: Pair) -> None:
    client: Any = pair[0]
    mistakes: list[tuple[Callable[[], object], type[Exception], str]] = [
        (lambda: sidelane.connect("frames"), ValueError, "shm://"),
        (lambda: sidelane.connect("shm://x", hello=bytes(25)), ValueError, "24"),
        (lambda: sidelane.Endpoint({"pool.sise": 1}), ValueError, "size"),
        (lambda: client.send("text"), TypeError, "bytes-like"),
        (lambda: client.send(memoryview(b"abcd")[::2]), BufferError, "contiguous"),
        (lambda: client.send(b"", header=bytes(65)), ValueError, "64"),
        (lambda: client.send(bytes(17 * MIB)), ValueError, "limit"),
        (lambda: client.alloc(1 << 40), ValueError, "pool.size"),
        (lambda: client.alloc(-1), OverflowError, "negative"),
        (lambda: client.recv(math.nan), ValueError, "NaN"),
        (lambda: client.subscribe("news", lag="fast"), ValueError, "'hold'"),
    ]
    for mistake, kind, text in mistakes:
        with pytest.raises(kind, match=text):
            mistake()
    client.send(b"fine")
    assert pair[1].recv(PATIENCE) == b"fine"
