"""The parts of the API that never wait, and so are the same for threads and for asyncio."""

import errno
import operator
import os
from collections.abc import Sequence
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from sidelane import _native
from sidelane._native import Buffer, Message, Operation, Peer
from sidelane._process import default_endpoint, start_endpoint
from sidelane._types import Settings

EndpointT = TypeVar("EndpointT", bound="BaseEndpoint")
Shape = SupportsIndex | Sequence[SupportsIndex]

_DTYPE_NAMES = frozenset(_native.dtype_names())


def _dtype_name(dtype: Any) -> str:
    """Takes a name such as "float32", a type of PyTorch's, or whatever numpy.dtype() takes."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name in _DTYPE_NAMES:
        return name
    try:
        import numpy

        return str(numpy.dtype(dtype))
    except (ImportError, TypeError):
        return name


def closed_listener() -> OSError:
    return OSError(errno.EBADF, "the listener is closed")


def is_failure(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block that ends by raising this was cut short, which its peer should know."""
    return kind is not None and not issubclass(kind, GeneratorExit | SystemExit)


class Closing:
    """Closes at the end of a `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BaseEndpoint:
    def __init__(
        self,
        settings: Settings | None = None,
        *,
        file: str | os.PathLike[str] | None = None,
        spin: float = 0,
    ) -> None:
        """`settings`, such as {"pool.size": "1GiB"}, override `file` and SIDELANE_* variables.

        A blocking wait spins for `spin` seconds before it sleeps, and with math.inf for ever.
        """
        self._native = start_endpoint(settings or {}, file, spin)

    @classmethod
    def default(cls) -> Self:
        """This process's endpoint for the module's own functions, such as connect()."""
        return cls._over(default_endpoint.get())

    @classmethod
    def _over(cls, native: _native.Endpoint) -> Self:
        endpoint = cls.__new__(cls)
        endpoint._native = native
        return endpoint

    def metrics(self) -> str:
        """Its counters, in Prometheus's text format."""
        return self._native.metrics()

    def _alloc_array(self, shape: Shape, dtype: object) -> "Operation[Buffer]":
        lengths = shape if isinstance(shape, Sequence) else [shape]
        return self._native.alloc_array(list(map(operator.index, lengths)), _dtype_name(dtype))


class BaseListener(Closing, Generic[EndpointT]):
    def __init__(self, endpoint: EndpointT, native: _native.Listener) -> None:
        self.endpoint = endpoint
        self._native = native

    @property
    def address(self) -> str:
        """Where clients can connect, with the port that was chosen for port 0."""
        return self._native.address

    def close(self) -> None:
        """Stop listening. Connections that were accepted go on, and the others are aborted."""
        self._native.close()

    def __repr__(self) -> str:
        return f"<sidelane.Listener at {self.address}>"


class BaseConnection(Generic[EndpointT]):
    def __init__(self, endpoint: EndpointT, native: _native.Connection) -> None:
        self.endpoint = endpoint
        self._native = native

    @property
    def peer(self) -> Peer:
        """The other side, and the transport to it."""
        return self._native.peer

    @property
    def closed(self) -> bool:
        """Whether it has ended. What arrived before that can still be received."""
        return self._native.closed

    def begin_close(self) -> None:
        """Close gracefully, and do not wait for the peer's answer."""
        self._native.begin_close()

    def abort(self) -> None:
        """Close at once, whatever is on its way. The peer gets a ConnectionError."""
        self._native.abort()

    def __repr__(self) -> str:
        return f"<sidelane.Connection with {self.peer.address} over {self.peer.transport}>"


class BaseCall:
    def __init__(self, native: _native.Call, request: Message) -> None:
        self._native = native
        self.request = request

    @property
    def method(self) -> int:
        """The number that the caller gave."""
        return self._native.method

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller gives up, or None if it never does."""
        return self._native.time_left

    @property
    def expired(self) -> bool:
        """Whether nobody waits for an answer any more."""
        return self._native.expired

    def fail(self, code: int, text: str = "") -> None:
        """Answer with a failure, which the caller gets as CallFailedError."""
        self._native.fail(code, text)


class BaseTopic(Closing):
    def __init__(self, native: _native.Topic) -> None:
        self._native = native

    @property
    def subscribers(self) -> int:
        """How many subscriptions it has now."""
        return self._native.subscribers

    def close(self) -> None:
        """End it. Its subscribers get what was published, and then None."""
        self._native.close()


class BaseSubscription(Closing):
    def __init__(self, native: _native.Subscription) -> None:
        self._native = native

    @property
    def missed(self) -> int:
        """How many messages were skipped before the last one received."""
        return self._native.missed

    def close(self) -> None:
        """Unsubscribe. recv() then gives None."""
        self._native.close()


class BaseRemoteWindow:
    def __init__(self, native: _native.RemoteWindow) -> None:
        self._native = native

    @property
    def header(self) -> bytes:
        """The bytes that were sent with it."""
        return self._native.header

    def __len__(self) -> int:
        return len(self._native)
