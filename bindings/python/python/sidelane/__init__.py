"""Zero-copy messaging over shared memory, RDMA, TCP and TLS. The address picks the transport.

The calls here block. sidelane.aio has the same for asyncio.
"""

from sidelane._blocking import (
    Call,
    Connection,
    Endpoint,
    Listener,
    RemoteWindow,
    Subscription,
    Topic,
    connect,
    listen,
    topic,
)
from sidelane._errors import CallConnectionError, CallError, CallFailedError, CallTimeoutError
from sidelane._native import VERSION, Array, Buffer, Message, Peer, Window

__version__ = VERSION

__all__ = [
    "Array",
    "Buffer",
    "Call",
    "CallConnectionError",
    "CallError",
    "CallFailedError",
    "CallTimeoutError",
    "Connection",
    "Endpoint",
    "Listener",
    "Message",
    "Peer",
    "RemoteWindow",
    "Subscription",
    "Topic",
    "Window",
    "connect",
    "listen",
    "topic",
]
