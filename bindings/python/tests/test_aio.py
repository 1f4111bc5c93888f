"""The API for asyncio."""

import asyncio
import contextlib
import gc
import inspect
import os
from collections.abc import AsyncIterator

import pytest

import sidelane
from sidelane import aio
from support import MIB, PATIENCE, pattern, present


@contextlib.asynccontextmanager
async def connected(address: str) -> AsyncIterator[tuple[aio.Connection, aio.Connection]]:
    async with (
        asyncio.timeout(PATIENCE),
        aio.Endpoint() as endpoint,
        await aio.listen(address) as listener,
        await endpoint.connect(listener.address) as client,
    ):
        yield client, await listener.accept()


def test_it_has_all_that_the_blocking_api_has() -> None:
    def parameters(thing: object) -> object:
        if inspect.isclass(thing):
            members = inspect.getmembers(thing)
            return {name: parameters(member) for name, member in members if name[0] != "_"}
        if callable(thing):
            return [
                (p.name, p.kind, p.default) for p in inspect.signature(thing).parameters.values()
            ]
        return None

    for name in aio.__all__:
        assert parameters(getattr(aio, name)) == parameters(getattr(sidelane, name)), name


def test_one_loop_serves_many_clients(address: str) -> None:
    async def echo(connection: aio.Connection) -> None:
        async for message in connection:
            await connection.send(message, header=message.header)

    async def visit(address: str, number: int) -> None:
        async with await aio.connect(address) as connection:
            for size in (number, number * 10_000):
                await connection.send(pattern(size), header=b"%d" % number)
                echoed = present(await connection.recv())
                assert (bytes(echoed), echoed.header) == (pattern(size), b"%d" % number)

    async def serve(listener: aio.Listener, tasks: asyncio.TaskGroup) -> None:
        async for connection in listener:
            tasks.create_task(echo(connection))

    async def main() -> None:
        async with (
            asyncio.timeout(PATIENCE),
            asyncio.TaskGroup() as tasks,
            await aio.listen(address) as listener,
        ):
            tasks.create_task(serve(listener, tasks))
            await asyncio.gather(*(visit(listener.address, number) for number in range(30)))

    asyncio.run(main())


def test_cancelled_receives_lose_nothing(address: str) -> None:
    async def main() -> None:
        async with connected(address) as (client, server):
            with pytest.raises(TimeoutError):
                await server.recv(timeout=0.01)
            for number in range(200):
                receiving = asyncio.create_task(server.recv())
                await asyncio.sleep(0)
                await client.send(bytes([number]))
                for _ in range(number % 20):
                    await asyncio.sleep(0)
                message = await server.recv() if receiving.cancel() else receiving.result()
                assert message == bytes([number])

    asyncio.run(main())


def test_calls_are_answered_in_any_order_and_can_be_cancelled(address: str) -> None:
    async def main() -> None:
        async with connected(address) as (client, server):
            calling = [asyncio.create_task(client.call(method)) for method in range(3)]
            calls = [await anext(server.calls()) for _ in calling]
            calling[0].cancel()
            while not calls[0].expired:
                await asyncio.sleep(0.005)
            await calls[2].respond(pattern(MIB))
            calls[1].fail(5)
            assert await calling[2] == pattern(MIB)
            with pytest.raises(sidelane.CallFailedError):
                await calling[1]

    asyncio.run(main())


def test_topics_buffers_and_windows(address: str) -> None:
    async def main() -> None:
        async with connected(address) as (client, server):
            with aio.topic("frames") as topic:
                subscription = await client.subscribe("frames")
                await topic.publish(await server.alloc_array((2, 3), "int8"))
            assert [message.array().shape async for message in subscription] == [(2, 3)]

            window, local = sidelane.Window(64, write=True, atomic=True), bytearray(4)
            await server.send_window(window)
            remote, buffer = present(await client.recv_window()), await client.alloc(4)
            memoryview(buffer)[:] = b"abcd"
            await remote.write(8, buffer, notice=3)
            assert await server.recv_notice() == 3
            await remote.read_many(sidelane.Window.adopt(local), [(0, 10, 2), (2, 8, 2)])
            await remote.write_many(sidelane.Window.adopt(local), [(0, 16, 4)])
            assert await remote.read(16, 4) == b"cdab"
            assert [await remote.fetch_add(0, 2), await remote.compare_swap(0, 2, 0)] == [0, 2]
            await server.endpoint.revoke(window)

    asyncio.run(main())


def test_loops_come_and_go_and_leave_nothing_open() -> None:
    async def wait(listener: aio.Listener) -> None:
        with pytest.raises(TimeoutError):
            await listener.accept(timeout=0.001)

    def descriptors_after(loops: int) -> int:
        for _ in range(loops):
            asyncio.run(wait(listener))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    with asyncio.run(aio.listen("shm://loops")) as listener:
        assert descriptors_after(1) >= descriptors_after(20)
