"""Listening and connecting. The server speaks first, and says whether TLS follows."""

import asyncio
import inspect
import logging
import ssl
from collections.abc import Callable
from typing import Any

from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, Comm, Connector, FatalCommClosedError
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import get_ip, get_ipv6

from sidelane import aio
from sidelane._dask.comm import SidelaneComm, comm_error
from sidelane._dask.stream import Stream, TlsStream
from sidelane._process import SharedEndpoint

Handler = Callable[[Comm], object]

PREFIX = "sidelane://"
PLAIN, ENCRYPTED = b"dask 1 plain", b"dask 1 tls"
# The seconds for which a stranger can hold a connection without proving who it is.
HANDSHAKE_TIME = 60

logger = logging.getLogger("distributed.comm.sidelane")

# A peer can read the pool before it has shown a certificate, so no plain text may lie in that one.
_endpoints = {PLAIN: SharedEndpoint(), ENCRYPTED: SharedEndpoint()}


class _Security:
    def __init__(self, address: str, arguments: dict[str, Any]) -> None:
        self.context: ssl.SSLContext | None = arguments.get("ssl_context")
        if self.context is None and arguments.get("require_encryption"):
            raise RuntimeError(
                f"encryption is required for {PREFIX}{address}, but Dask's Security has no "
                "certificates; give it tls_ca_file, and a certificate and a key for this role"
            )
        self.greeting = PLAIN if self.context is None else ENCRYPTED

    def endpoint(self) -> aio.Endpoint:
        return aio.Endpoint._over(_endpoints[self.greeting].get())

    async def open_stream(self, connection: aio.Connection, server_name: str | None) -> Stream:
        if self.context is None:
            return Stream(connection)
        stream = TlsStream(connection, self.context, server_name=server_name)
        await stream.shake_hands()
        return stream


def _host_and_port(address: str) -> tuple[str, int]:
    host, port = parse_host_port(address.partition("://")[2])
    return host, port


class SidelaneConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        security, (host, port) = _Security(address, arguments), parse_host_port(address)
        connection = await security.endpoint().connect(f"auto://{unparse_host_port(host, port)}")
        try:
            if (greeting := await connection.recv()) is None:
                raise ConnectionResetError("the server has stopped")
            if greeting != security.greeting:
                raise FatalCommClosedError(_mismatch(address, bytes(greeting)))
            server_name = arguments.get("server_hostname") or host
            stream = await security.open_stream(connection, server_name)
        except BaseException as error:
            connection.begin_close()
            if isinstance(error, ssl.SSLError):
                raise comm_error(PREFIX + address, error) from error
            raise
        local = unparse_host_port(_own_host_towards(_host_and_port(connection.peer.address)[0]), 0)
        return SidelaneComm(stream, PREFIX + local, PREFIX + address, deserialize)


def _mismatch(address: str, greeting: bytes) -> str:
    reasons = {
        PLAIN: "has no TLS, and this side's Security has certificates",
        ENCRYPTED: "needs TLS, and this side's Security has no certificates",
    }
    return f"{PREFIX}{address} {reasons.get(greeting, 'is no Dask server of this version')}"


def _own_host_towards(host: str) -> str:
    return str(get_ipv6(host) if ":" in host else get_ip(host))


class SidelaneListener(BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        handler: Handler,
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self._security = _Security(address, arguments)
        self._host, self._port = parse_host_port(address, default_port)
        self._handler, self._default_host = handler, default_host
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._listener: aio.Listener | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        address = unparse_host_port(self._host or "0.0.0.0", self._port)
        self._listener = await self._security.endpoint().listen(f"auto://{address}")
        self._host, self._port = _host_and_port(self._listener.address)
        self._keep(asyncio.create_task(self._accept(self._listener)))

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: aio.Listener) -> None:
        while self._listener is listener:
            try:
                self._keep(asyncio.create_task(self._serve(await listener.accept())))
            except OSError as error:
                if self._listener is listener:
                    logger.warning("Cannot accept at %s: %s", self.listen_address, error)
                    await asyncio.sleep(0.1)

    async def _serve(self, connection: aio.Connection) -> None:
        peer = PREFIX + unparse_host_port(*_host_and_port(connection.peer.address))
        try:
            async with asyncio.timeout(HANDSHAKE_TIME):
                await connection.send(self._security.greeting)
                stream = await self._security.open_stream(connection, None)
            if self._listener is None:
                raise ConnectionAbortedError("the listener has stopped")
            comm = SidelaneComm(stream, self.contact_address, peer, self._deserialize)
            comm.allow_offload = self._allow_offload
            await self.on_connection(comm)
        except OSError as error:
            connection.begin_close()
            level = logging.WARNING if isinstance(error, ssl.SSLError) else logging.INFO
            logger.log(level, "The handshake with %s failed: %s", peer, error)
            return
        if inspect.isawaitable(handled := self._handler(comm)):
            await handled

    @property
    def listen_address(self) -> str:
        return PREFIX + str(unparse_host_port(self._host, self._port))

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self._host, self._default_host or self._host_facing_scheduler())
        return PREFIX + str(unparse_host_port(host, self._port))

    def _host_facing_scheduler(self) -> str | None:
        """A worker works this out only for Dask's own protocols."""
        scheduler = getattr(getattr(self._handler, "__self__", None), "scheduler", None)
        address = getattr(scheduler, "address", None)
        return _own_host_towards(get_address_host(address)) if address else None
