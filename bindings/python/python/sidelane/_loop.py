"""Awaiting the native operations on an event loop."""

import asyncio
import itertools
import math
import weakref
from typing import TypeVar

from sidelane._native import Operation, Wakeups

T = TypeVar("T")


class _Waits:
    """One loop's waiting operations, all of which one descriptor wakes. The loop keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.wakeups = Wakeups()
        self.tokens = itertools.count()
        self.sleepers: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.wakeups.take():
            sleeper = self.sleepers.get(token)
            if sleeper is not None and not sleeper.done():
                sleeper.set_result(None)

    async def until_done(self, operation: "Operation[T]", token: int) -> None:
        try:
            while True:
                sleeper = self.sleepers[token] = self.loop.create_future()
                await sleeper
                if operation.advance(self.wakeups, token):
                    return
        finally:
            del self.sleepers[token]


_waits_by_loop: weakref.WeakValueDictionary[int, _Waits] = weakref.WeakValueDictionary()


async def result(operation: "Operation[T]", timeout: float | None = None) -> T:
    """An operation finishes only within this task's own step, so a cancel loses nothing."""
    loop = asyncio.get_running_loop()
    waits = _waits_by_loop.get(id(loop))
    if waits is None:
        waits = _waits_by_loop[id(loop)] = _Waits(loop)
    token = next(waits.tokens)
    try:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("a time in seconds cannot be NaN")
        if operation.advance(waits.wakeups, token):
            pass
        elif timeout is None:
            await waits.until_done(operation, token)
        else:
            async with asyncio.timeout(timeout):
                await waits.until_done(operation, token)
    except BaseException:
        # A traceback would keep the operation, and with it its place in line.
        operation.cancel()
        raise
    return operation.result()
