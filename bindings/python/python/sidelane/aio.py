"""Sidelane for asyncio. Each name means what it does in `sidelane`, and whatever waits is awaited.

Cancelling is safe: a receive loses nothing, and a send has sent all of its message or none.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from sidelane import _common
from sidelane._loop import result
from sidelane._native import Buffer, Message, Window
from sidelane._types import BytesLike, Lag, Pieces, Start

__all__ = [
    "Call",
    "Connection",
    "Endpoint",
    "Listener",
    "RemoteWindow",
    "Subscription",
    "Topic",
    "connect",
    "listen",
    "topic",
]

T = TypeVar("T")


class _UntilNone(Generic[T]):
    """Not a generator, which would keep its last item, and which a cancel would end."""

    def __init__(self, get_next: Callable[[], Awaitable[T | None]]) -> None:
        self._get_next = get_next

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (item := await self._get_next()) is None:
            raise StopAsyncIteration
        return item


class _Closing(_common.Closing):
    """Its close does not wait, so `with` does as well as `async with`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class Endpoint(_common.BaseEndpoint):
    """See sidelane.Endpoint."""

    async def listen(self, address: str) -> Listener:
        # It may have to look a name up.
        return Listener(self, await asyncio.to_thread(self._native.listen, address))

    async def connect(
        self, address: str, *, hello: BytesLike = b"", wait: float = 0, timeout: float | None = None
    ) -> Connection:
        return Connection(self, await result(self._native.connect(address, hello, wait), timeout))

    async def alloc(self, size: int, timeout: float | None = None) -> Buffer:
        return await result(self._native.alloc(size), timeout)

    async def alloc_array(
        self, shape: _common.Shape, dtype: object, timeout: float | None = None
    ) -> Buffer:
        return await result(self._alloc_array(shape, dtype), timeout)

    def topic(
        self, name: str, *, backlog: int = 4096, history: int = 0, may_hold: bool = True
    ) -> Topic:
        return Topic(self._native.topic(name, backlog, history, may_hold))

    async def revoke(self, window: Window) -> None:
        await result(self._native.revoke(window))

    async def close(self) -> None:
        await asyncio.to_thread(self._native.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Listener(_common.BaseListener[Endpoint], _Closing):
    """See sidelane.Listener."""

    async def accept(self, timeout: float | None = None) -> Connection:
        if (connection := await self._next(timeout)) is None:
            raise _common.closed_listener()
        return connection

    async def _next(self, timeout: float | None = None) -> Connection | None:
        accepted = await result(self._native.accept(), timeout)
        return None if accepted is None else Connection(self.endpoint, accepted)

    def __aiter__(self) -> _UntilNone[Connection]:
        return _UntilNone(self._next)


class Connection(_common.BaseConnection[Endpoint]):
    """See sidelane.Connection."""

    async def send(
        self, data: BytesLike, timeout: float | None = None, *, header: BytesLike = b""
    ) -> None:
        if not self._native.try_send(data, header):
            await result(self._native.send(data, header), timeout)

    async def recv(self, timeout: float | None = None) -> Message | None:
        return await result(self._native.recv(), timeout)

    async def alloc(self, size: int, timeout: float | None = None) -> Buffer:
        return await self.endpoint.alloc(size, timeout)

    async def alloc_array(
        self, shape: _common.Shape, dtype: object, timeout: float | None = None
    ) -> Buffer:
        return await self.endpoint.alloc_array(shape, dtype, timeout)

    async def call(
        self, method: int, data: BytesLike = b"", timeout: float | None = None
    ) -> Message:
        return await result(self._native.call(method, data, timeout))

    async def recv_call(self, timeout: float | None = None) -> Call | None:
        arrived = await result(self._native.recv_call(), timeout)
        return None if arrived is None else Call(*arrived)

    def calls(self) -> _UntilNone[Call]:
        return _UntilNone(self.recv_call)

    async def subscribe(
        self,
        name: str,
        *,
        lag: Lag = "hold",
        start: Start = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Subscription:
        return Subscription(await result(self._native.subscribe(name, lag, start, wait), timeout))

    async def send_window(
        self, window: Window, timeout: float | None = None, *, header: BytesLike = b""
    ) -> None:
        await result(self._native.send_window(window, header), timeout)

    async def recv_window(self, timeout: float | None = None) -> RemoteWindow | None:
        window = await result(self._native.recv_window(), timeout)
        return None if window is None else RemoteWindow(window)

    async def hello_window(self) -> RemoteWindow | None:
        window = await result(self._native.hello_window())
        return None if window is None else RemoteWindow(window)

    async def recv_notice(self, timeout: float | None = None) -> int | None:
        return await result(self._native.recv_notice(), timeout)

    async def close(self) -> None:
        if not self.closed:
            await result(self._native.close())

    def __aiter__(self) -> _UntilNone[Message]:
        return _UntilNone(self.recv)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if _common.is_failure(failure):
            self.abort()
        else:
            await self.close()


class Call(_common.BaseCall):
    """See sidelane.Call."""

    async def respond(self, data: BytesLike = b"") -> None:
        await result(self._native.respond(data))


class Topic(_common.BaseTopic, _Closing):
    """See sidelane.Topic."""

    async def publish(self, data: BytesLike, timeout: float | None = None) -> int:
        return await result(self._native.publish(data), timeout)


class Subscription(_common.BaseSubscription, _Closing):
    """See sidelane.Subscription."""

    async def recv(self, timeout: float | None = None) -> Message | None:
        return await result(self._native.recv(), timeout)

    def __aiter__(self) -> _UntilNone[Message]:
        return _UntilNone(self.recv)


class RemoteWindow(_common.BaseRemoteWindow):
    """See sidelane.RemoteWindow. Work that has begun goes on after a cancel."""

    async def read(self, offset: int, size: int) -> Buffer:
        return await result(self._native.read(offset, size))

    async def write(self, offset: int, data: BytesLike, *, notice: int | None = None) -> None:
        await result(self._native.write(offset, data, notice))

    async def fetch_add(self, offset: int, add: int) -> int:
        return await result(self._native.fetch_add(offset, add))

    async def compare_swap(self, offset: int, expected: int, new: int) -> int:
        return await result(self._native.compare_swap(offset, expected, new))

    async def read_many(self, local: Window, pieces: Pieces) -> None:
        await result(self._native.read_many(local, pieces))

    async def write_many(self, local: Window, pieces: Pieces) -> None:
        await result(self._native.write_many(local, pieces))


async def listen(address: str) -> Listener:
    """Endpoint.listen, on this process's default endpoint."""
    return await Endpoint.default().listen(address)


async def connect(
    address: str, *, hello: BytesLike = b"", wait: float = 0, timeout: float | None = None
) -> Connection:
    """Endpoint.connect, on this process's default endpoint."""
    return await Endpoint.default().connect(address, hello=hello, wait=wait, timeout=timeout)


def topic(name: str, *, backlog: int = 4096, history: int = 0, may_hold: bool = True) -> Topic:
    """Endpoint.topic, on this process's default endpoint."""
    return Endpoint.default().topic(name, backlog=backlog, history=history, may_hold=may_hold)
