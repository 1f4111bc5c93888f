"""Rust, C and Python exchange messages, calls and topics. bindings/c/tests/peer.c has the script."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sidelane
from support import CHECKOUT, PATIENCE, finish, pattern, read_line, run, started

BUILD = Path(os.environ.get("SIDELANE_TEST_BUILD", CHECKOUT / "target/checked"))
PEERS = [BUILD / "c/peer", BUILD / "examples/rust_peer"]
SHOUT, ANNOUNCE, UNKNOWN = 1, 2, 3


def serve(listener: sidelane.Listener, news: sidelane.Topic, threads: ThreadPoolExecutor) -> None:
    def echo() -> None:
        for message in connection:
            connection.send(message, header=message.header)

    connection = listener.accept(PATIENCE)
    echoing = threads.submit(echo)
    for call in connection.calls():
        if call.method == SHOUT:
            call.respond(bytes(call.request).upper())
        elif call.method == ANNOUNCE:
            news.publish(call.request)
            call.respond()
        else:
            call.fail(404, "no such method")
    echoing.result(PATIENCE)


def visit(address: str) -> None:
    with sidelane.connect(address) as connection, connection.subscribe("news") as news:
        for body in map(pattern, (32, 1 << 20)):
            connection.send(body, header=b"from Python")
            echoed = connection.recv(PATIENCE)
            assert echoed is not None and (bytes(echoed), echoed.header) == (body, b"from Python")
            assert connection.call(SHOUT, body, PATIENCE) == body.upper()
            assert connection.call(ANNOUNCE, body, PATIENCE) == b""
            assert news.recv(PATIENCE) == body
            with pytest.raises(sidelane.CallFailedError, match="404: no such method"):
                connection.call(UNKNOWN, body, PATIENCE)


def test_each_language_visits_the_others(address: str, threads: ThreadPoolExecutor) -> None:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(sidelane.listen(address))
        news = stack.enter_context(sidelane.topic("news"))
        for peer, other in (PEERS, PEERS[::-1]):
            serving = threads.submit(serve, listener, news, threads)
            assert run([peer, "visit", listener.address]) == "ok"
            serving.result(PATIENCE)

            own_address = f"{address}-{peer.name}" if address.startswith("shm") else address
            server = stack.enter_context(started([peer, "serve", own_address]))
            visit(served := read_line(server))
            assert run([other, "visit", served]) == "ok"
            finish(server)
