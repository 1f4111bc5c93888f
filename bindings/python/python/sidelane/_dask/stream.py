"""A stream of bytes over a connection's messages, as it is or inside TLS."""

import asyncio
import ssl
from collections.abc import Iterable

from sidelane import aio

# The longest message. Both sides copy at once, each a different piece, while that is still cached.
PIECE = 1 << 20
# Shorter parts are cheaper to join than to send one by one.
LEAST_SENT_ALONE = 32 << 10
LONGEST_RECORD = 16 << 10
_NOTHING = memoryview(b"")


class Stream:
    """Its end, wherever it comes, is a ConnectionError."""

    def __init__(self, connection: aio.Connection) -> None:
        self.connection = connection
        self._unread = _NOTHING

    async def write(self, parts: Iterable[memoryview]) -> None:
        joined = bytearray()
        for part in parts:
            is_short = len(part) < LEAST_SENT_ALONE
            if joined and (not is_short or len(joined) + len(part) > PIECE):
                await self._send(memoryview(joined))
                joined = bytearray()
            if is_short:
                joined += part
                continue
            for start in range(0, len(part), PIECE):
                await self._send(part[start : start + PIECE])
                # A peer that keeps up never makes this wait, and heartbeats need their turn.
                await asyncio.sleep(0)
        if joined:
            await self._send(memoryview(joined))

    async def read_into(self, place: memoryview) -> None:
        while place:
            if not self._unread:
                self._unread = await self._recv()
            count = min(len(place), len(self._unread))
            place[:count] = self._unread[:count]
            # Even an empty view would keep the message, and its place in the pool.
            place, self._unread = place[count:], self._unread[count:] or _NOTHING
            if place:
                await asyncio.sleep(0)

    async def _send(self, piece: memoryview) -> None:
        await self.connection.send(piece)

    async def _recv(self) -> memoryview:
        if (message := await self.connection.recv()) is None:
            raise ConnectionResetError("the connection was closed")
        return memoryview(message)


class TlsStream(Stream):
    """Dask gives an SSLContext, from which no key can be taken, so Python's own TLS does the work.

    That honours all of Dask's settings on every transport, and the pool holds only ciphertext.
    """

    def __init__(
        self,
        connection: aio.Connection,
        context: ssl.SSLContext,
        *,
        server_name: str | None,
    ) -> None:
        """A server has no `server_name`."""
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)

    async def shake_hands(self) -> None:
        while True:
            try:
                self.tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                self._incoming.write(await super()._recv())
            except ssl.SSLError:
                # The alert tells the peer why.
                await self._flush()
                raise
            else:
                return await self._flush()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self.connection.send(self._outgoing.read())

    async def _send(self, piece: memoryview) -> None:
        while piece:
            piece = piece[self.tls.write(piece) :]
        await self._flush()

    async def _recv(self) -> memoryview:
        records: list[bytes] = []
        while True:
            try:
                while record := self.tls.read(LONGEST_RECORD):
                    records.append(record)
                raise ConnectionResetError("the peer has ended its TLS session")
            except ssl.SSLWantReadError:
                if records:
                    return memoryview(b"".join(records))
            self._incoming.write(await super()._recv())
