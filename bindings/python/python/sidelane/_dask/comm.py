"""Dask's messages on a stream: the number of frames, their lengths, and then the frames."""

import asyncio
import contextlib
import ssl
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview

from sidelane._dask.stream import Stream, TlsStream
from sidelane._native import populate

# Getting fresh pages takes as long as filling them, so for a long frame another thread does it.
LEAST_POPULATED = 8 << 20


def comm_error(place: object, error: OSError) -> CommClosedError:
    """Dask tries again after any error that is not fatal."""
    kind = FatalCommClosedError if isinstance(error, ssl.SSLError) else CommClosedError
    return kind(f"in {place}: {type(error).__name__}: {error}")


class SidelaneComm(Comm):
    def __init__(self, stream: Stream, local: str, peer: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._stream: Stream | None = stream
        # Dask's connect() reads these two by name.
        self._local_addr, self._peer_addr = local, peer
        self._writing = asyncio.Lock()
        self._extra: dict[str, object] = {"transport": stream.connection.peer.transport}
        if isinstance(stream, TlsStream):
            self._extra.update(peercert=stream.tls.getpeercert(), cipher=stream.tls.cipher())

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return self._extra["transport"] == "shm"

    @property
    def extra_info(self) -> dict[str, object]:
        return self._extra

    async def read(self, deserializers: object = None) -> Any:
        with self._using_stream() as stream:
            [count] = (await _read(stream, 8)).cast("Q")
            lengths = (await _read(stream, 8 * count)).cast("Q")
            # Workers keep frames for long and write to them, so they do not stay in the pool.
            frames = [await _read(stream, length) for length in lengths]
        if self._stream is None:
            raise CommClosedError(f"{self} was closed during a read")
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self}: a message was cut short") from error

    async def write(
        self, msg: object, serializers: object = None, on_error: str | None = "message"
    ) -> int:
        context = {"sender": self.local_info, "recipient": self.remote_info}
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context=context | self.handshake_options,
            # Only compression needs short frames, which the reader would copy to join them again.
            frame_split_size=None if self.handshake_options.get("compression") else sys.maxsize,
        )
        parts = [ensure_memoryview(frame) for frame in frames]
        lengths = struct.pack(f"{len(parts) + 1}Q", len(parts), *map(len, parts))
        async with self._writing:
            with self._using_stream() as stream:
                await stream.write([memoryview(lengths), *parts])
        return len(lengths) + sum(map(len, parts))

    @contextlib.contextmanager
    def _using_stream(self) -> Iterator[Stream]:
        """Whatever interrupts this leaves the stream at an unknown place, and so ends it."""
        if (stream := self._stream) is None:
            raise CommClosedError(f"{self} is closed")
        try:
            yield stream
        except BaseException as error:
            self.abort()
            if isinstance(error, OSError):
                raise comm_error(self, error) from error
            raise

    async def close(self) -> None:
        try:
            async with self._writing:
                pass
        finally:
            self.abort()

    def abort(self) -> None:
        # Dask counts on what it has written arriving even so, as it does over TCP.
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.connection.begin_close()

    def closed(self) -> bool:
        return self._stream is None or self._stream.connection.closed


async def _read(stream: Stream, length: int) -> memoryview:
    place = host_array(length)
    if length >= LEAST_POPULATED:
        threading.Thread(target=populate, args=[place], daemon=True).start()
    await stream.read_into(place)
    return place
