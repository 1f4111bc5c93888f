"""The comms that Dask gets for sidelane://."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator
from typing import Any

import numpy
import pytest
from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError, connect, listen
from distributed.protocol.serialize import to_serialize
from distributed.security import Security

from support import MIB, PATIENCE

NONE = Security()


@pytest.fixture(scope="module")
def secured(tmp_path_factory: pytest.TempPathFactory) -> list[Security]:
    """Two clusters' settings, neither of which trusts the other."""

    def make(name: str) -> Security:
        file = str(tmp_path_factory.mktemp(name) / "all.pem")
        command = f"openssl req -x509 -noenc -newkey ed25519 -subj /CN={name}".split()
        subprocess.run([*command, "-keyout", file, "-out", file], check=True, capture_output=True)
        roles = {f"tls_{role}_cert": file for role in ("client", "scheduler")}
        return Security(require_encryption=True, tls_ca_file=file, **roles)

    return [make("ours"), make("theirs")]


@contextlib.asynccontextmanager
async def listening(security: Security) -> AsyncIterator[tuple[str, asyncio.Queue[Comm]]]:
    accepted = asyncio.Queue[Comm]()
    arguments = security.get_listen_args("scheduler")
    async with asyncio.timeout(PATIENCE):
        async with listen("sidelane://127.0.0.1:0", accepted.put, **arguments) as listener:
            yield listener.contact_address, accepted


async def dial(address: str, security: Security) -> Any:
    return await connect(address, **security.get_connection_args("client"))


@pytest.mark.parametrize("is_secured", [False, True])
def test_frames_of_any_size_arrive_writable(is_secured: bool, secured: list[Security]) -> None:
    security = secured[0] if is_secured else NONE
    # The last is longer than the pool.
    arrays = [numpy.arange(size // 8) for size in (0, 8, *[30_000] * 50, MIB + 8, 80 * MIB)]

    async def main() -> None:
        async with listening(security) as (address, accepted):
            client, server = await dial(address, security), await accepted.get()
            assert client.extra_info["transport"] == "shm" and client.same_host
            assert ("peercert" in server.extra_info) == is_secured
            message = {"data": list(map(to_serialize, arrays))}
            _, received = await asyncio.gather(client.write(message), server.read())
            for got, sent in zip(received["data"], arrays, strict=True):
                assert numpy.array_equal(got, sent) and got.flags.writeable
            await server.write("last")
            server.abort()
            assert await client.read() == "last"
            for use in (client.read(), client.write("late"), server.read()):
                with pytest.raises(CommClosedError):
                    await use
            assert client.closed() and server.closed()

    asyncio.run(main())


def test_a_cancelled_write_ends_the_comm_and_garbles_nothing() -> None:
    async def main() -> None:
        async with listening(NONE) as (address, accepted):
            client, server = await dial(address, NONE), await accepted.get()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.write(to_serialize(numpy.ones(16 * MIB))), 1)
            await client.close()
            with pytest.raises(CommClosedError):
                await server.read()

    asyncio.run(main())


def test_nothing_is_read_from_a_peer_that_security_does_not_admit(secured: list[Security]) -> None:
    ours, theirs = secured
    # It trusts the server, and has a certificate that the server does not trust.
    intruder = Security(tls_ca_file=ours.tls_ca_file, tls_client_cert=theirs.tls_client_cert)  # type: ignore[attr-defined]
    cases = [(ours, NONE, "needs TLS"), (NONE, ours, "has no TLS")]
    cases += [(ours, theirs, "CERTIFICATE_VERIFY_FAILED"), (ours, intruder, None)]  # type: ignore[list-item]

    async def main() -> None:
        for server, client, reason in cases:
            async with listening(server) as (address, accepted):
                kind = FatalCommClosedError if reason else CommClosedError
                with pytest.raises(kind, match=reason):
                    await dial(address, client)
                assert accepted.empty()

    asyncio.run(main())


def test_required_encryption_without_certificates_refuses_to_start() -> None:
    async def main() -> None:
        with pytest.raises(RuntimeError, match="encryption is required"):
            await listen("sidelane://127.0.0.1:0", print, require_encryption=True)
        with pytest.raises(RuntimeError, match="encryption is required"):
            await connect("sidelane://127.0.0.1:1", require_encryption=True)

    asyncio.run(main())
