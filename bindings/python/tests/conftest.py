import itertools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

import sidelane
from support import PATIENCE, Pair

# With "rdma", SIDELANE_TEST_IP is the address of the device.
TRANSPORTS = os.environ.get("SIDELANE_TEST_GROUPS", "shm,tcp").split(",")
_names = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def own_directory() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(SIDELANE_DIR=directory, DASK_TEMPORARY_DIRECTORY=directory)
        yield


@pytest.fixture(params=TRANSPORTS)
def address(request: pytest.FixtureRequest) -> str:
    """One to listen at."""
    if request.param == "rdma":
        return f"rdma://{os.environ['SIDELANE_TEST_IP']}:0"
    return f"shm://test-{next(_names)}" if request.param == "shm" else "tcp://127.0.0.1:0"


@pytest.fixture
def pair(address: str) -> Iterator[Pair]:
    """A client and a server, each with an endpoint of its own."""
    settings = {"pool.size": "16MiB"}
    with (
        sidelane.Endpoint(settings) as near,
        sidelane.Endpoint(settings) as far,
        far.listen(address) as listener,
    ):
        yield near.connect(listener.address), listener.accept(PATIENCE)


@pytest.fixture
def threads() -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(16)
    yield executor
    executor.shutdown(wait=False)
