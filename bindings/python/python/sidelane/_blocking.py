"""The API for threads. Every wait releases the GIL, and ends at Ctrl-C.

A timeout is in seconds, and None is for ever. One that passes raises TimeoutError, and loses nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

from sidelane import _common
from sidelane._native import Buffer, Message, Window
from sidelane._types import BytesLike, Lag, Pieces, Start


class Endpoint(_common.BaseEndpoint, _common.Closing):
    """A pool of memory and its connections. Any thread may use it, and all that is made from it."""

    def listen(self, address: str) -> Listener:
        """Listen at an address such as "shm://frames" or "auto://*:7471"."""
        return Listener(self, self._native.listen(address))

    def connect(
        self, address: str, *, hello: BytesLike = b"", wait: float = 0, timeout: float | None = None
    ) -> Connection:
        """Connect, with up to 24 bytes for the server's `peer.hello`.

        If nobody listens there yet, it keeps trying for `wait` seconds.
        """
        return Connection(self, self._native.connect(address, hello, wait).wait(timeout))

    def alloc(self, size: int, timeout: float | None = None) -> Buffer:
        """A writable buffer in the pool, as soon as there is room. Sending it copies nothing."""
        return self._native.alloc(size).wait(timeout)

    def alloc_array(
        self, shape: _common.Shape, dtype: object, timeout: float | None = None
    ) -> Buffer:
        """As alloc(), for an array that travels with its type and shape. Fill its array()."""
        return self._alloc_array(shape, dtype).wait(timeout)

    def topic(
        self, name: str, *, backlog: int = 4096, history: int = 0, may_hold: bool = True
    ) -> Topic:
        """Open a topic to all of this endpoint's peers.

        A subscriber may be `backlog` messages behind. The last `history` are kept for new ones.
        Without `may_hold`, subscribers that would hold the publisher back are refused.
        """
        return Topic(self._native.topic(name, backlog, history, may_hold))

    def revoke(self, window: Window) -> None:
        """Close a window to all peers, and wait until none can change it any more."""
        self._native.revoke(window).wait(None)

    def close(self) -> None:
        """Close all of its connections gracefully, and wait for that."""
        self._native.close()


class Listener(_common.BaseListener[Endpoint]):
    """Iterating over it accepts clients until it is closed."""

    def accept(self, timeout: float | None = None) -> Connection:
        """The next client."""
        if (accepted := self._native.accept().wait(timeout)) is None:
            raise _common.closed_listener()
        return Connection(self.endpoint, accepted)

    def __iter__(self) -> Iterator[Connection]:
        while (accepted := self._native.accept().wait(None)) is not None:
            yield Connection(self.endpoint, accepted)


class Connection(_common.BaseConnection[Endpoint]):
    """Iterating over it gives its messages until the peer closes.

    A `with` block closes it gracefully, or aborts it if the block ends with an exception.
    """

    def send(
        self, data: BytesLike, timeout: float | None = None, *, header: BytesLike = b""
    ) -> None:
        """Send a message, behind a header of up to 64 bytes, as soon as there is room.

        A Buffer is given up and not copied. Anything else is copied before this returns.
        """
        if not self._native.try_send(data, header):
            self._native.send(data, header).wait(timeout)

    def recv(self, timeout: float | None = None) -> Message | None:
        """The next message, or None once the peer has closed. A lost peer is a ConnectionError."""
        return self._native.wait_for_message(timeout)

    def alloc(self, size: int, timeout: float | None = None) -> Buffer:
        """See Endpoint.alloc."""
        return self.endpoint.alloc(size, timeout)

    def alloc_array(
        self, shape: _common.Shape, dtype: object, timeout: float | None = None
    ) -> Buffer:
        """See Endpoint.alloc_array."""
        return self.endpoint.alloc_array(shape, dtype, timeout)

    def call(self, method: int, data: BytesLike = b"", timeout: float | None = None) -> Message:
        """Make a call, and return its response or raise a CallError. The server sees the timeout."""
        return self._native.call(method, data, timeout).wait(None)

    def recv_call(self, timeout: float | None = None) -> Call | None:
        """The peer's next call, or None once it has closed."""
        arrived = self._native.recv_call().wait(timeout)
        return None if arrived is None else Call(*arrived)

    def calls(self) -> Iterator[Call]:
        """The peer's calls, until it closes."""
        # Not a generator, whose variable would keep a dropped call from being failed.
        return iter(self.recv_call, None)

    def subscribe(
        self,
        name: str,
        *,
        lag: Lag = "hold",
        start: Start = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Subscription:
        """Subscribe to a topic of the peer's. If there is none, `wait` for it or get LookupError.

        `lag` is what happens when this side falls behind: "hold" the publisher back, "skip" the
        oldest, get only the "latest", or "disconnect". `start` is a place in the topic's history.
        """
        return Subscription(self._native.subscribe(name, lag, start, wait).wait(timeout))

    def send_window(
        self, window: Window, timeout: float | None = None, *, header: BytesLike = b""
    ) -> None:
        """Open a window to the peer, until it is revoked or the connection closes."""
        self._native.send_window(window, header).wait(timeout)

    def recv_window(self, timeout: float | None = None) -> RemoteWindow | None:
        """The next window that the peer opens, or None once it has closed."""
        window = self._native.recv_window().wait(timeout)
        return None if window is None else RemoteWindow(window)

    def hello_window(self) -> RemoteWindow | None:
        """The window that a Rust or C peer opened as it connected or accepted, if it did."""
        window = self._native.hello_window().wait(None)
        return None if window is None else RemoteWindow(window)

    def recv_notice(self, timeout: float | None = None) -> int | None:
        """The notice of the peer's next write that has one, or None once it has closed."""
        return self._native.recv_notice().wait(timeout)

    def close(self) -> None:
        """Close gracefully, and wait until the peer has all that was sent, unless it has ended."""
        if not self.closed:
            self._native.close().wait(None)

    def __iter__(self) -> Iterator[Message]:
        while (message := self.recv()) is not None:
            yield message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if _common.is_failure(failure):
            self.abort()
        else:
            self.close()


class Call(_common.BaseCall):
    """A peer's call. Only its first answer counts, and one that is dropped unanswered fails."""

    def respond(self, data: BytesLike = b"") -> None:
        """Answer it. A response that the caller has given up on counts as sent."""
        self._native.respond(data).wait(None)


class Topic(_common.BaseTopic):
    """The publisher's side of a topic."""

    def publish(self, data: BytesLike, timeout: float | None = None) -> int:
        """Send a message to every subscriber, and return its sequence number."""
        return self._native.publish(data).wait(timeout)


class Subscription(_common.BaseSubscription):
    """Iterating over it gives the topic's messages until that ends."""

    def recv(self, timeout: float | None = None) -> Message | None:
        """The next message, or None once the topic has ended."""
        return self._native.recv().wait(timeout)

    def __iter__(self) -> Iterator[Message]:
        while (message := self.recv()) is not None:
            yield message


class RemoteWindow(_common.BaseRemoteWindow):
    """A peer's window. Work on it ends within the setting timeouts.operation."""

    def read(self, offset: int, size: int) -> Buffer:
        """Read into a buffer of the pool."""
        return self._native.read(offset, size).wait(None)

    def write(self, offset: int, data: BytesLike, *, notice: int | None = None) -> None:
        """Write, and wait until it has landed. The owner then gets `notice` from recv_notice()."""
        self._native.write(offset, data, notice).wait(None)

    def fetch_add(self, offset: int, add: int) -> int:
        """Add to the 8-byte word at `offset`, and return what it held."""
        return self._native.fetch_add(offset, add).wait(None)

    def compare_swap(self, offset: int, expected: int, new: int) -> int:
        """Store `new` in the word at `offset` if it holds `expected`, and return what it held."""
        return self._native.compare_swap(offset, expected, new).wait(None)

    def read_many(self, local: Window, pieces: Pieces) -> None:
        """Read pieces into `local`. Each is (local offset, remote offset, length)."""
        self._native.read_many(local, pieces).wait(None)

    def write_many(self, local: Window, pieces: Pieces) -> None:
        """Write pieces from `local`. Each is (local offset, remote offset, length)."""
        self._native.write_many(local, pieces).wait(None)


def listen(address: str) -> Listener:
    """Endpoint.listen, on this process's default endpoint."""
    return Endpoint.default().listen(address)


def connect(
    address: str, *, hello: BytesLike = b"", wait: float = 0, timeout: float | None = None
) -> Connection:
    """Endpoint.connect, on this process's default endpoint."""
    return Endpoint.default().connect(address, hello=hello, wait=wait, timeout=timeout)


def topic(name: str, *, backlog: int = 4096, history: int = 0, may_hold: bool = True) -> Topic:
    """Endpoint.topic, on this process's default endpoint."""
    return Endpoint.default().topic(name, backlog=backlog, history=history, may_hold=may_hold)
