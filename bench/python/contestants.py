"""One round trip of each contestant, as its client and its server do their parts."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import iceoryx2
import numpy
import sidelane
import zmq

SMALL, LARGE = 32, 8 << 20


@dataclass
class Side:
    is_client: bool
    size: int
    # A directory that is new for this round, and a pipe to the other side.
    directory: str
    pipe: Connection

    def payload(self) -> Any:
        array = numpy.full(self.size, 7, numpy.uint8)
        return array.tobytes() if self.size == SMALL else array


# On a client it returns the answer.
Trip = Callable[[], Any]


def echo(side: Side, send: Callable[[Any], object], recv: Callable[[], Any]) -> Trip:
    payload = side.payload()

    def ask() -> Any:
        send(payload)
        return recv()

    return ask if side.is_client else lambda: send(recv())


def open_sidelane(side: Side, spin: float) -> sidelane.Connection:
    endpoint, address = sidelane.Endpoint(spin=spin), f"shm://{side.directory}/socket"
    if side.is_client:
        return endpoint.connect(address, wait=60)
    with endpoint.listen(address) as listener:
        return listener.accept()


def sidelane_spinning(side: Side) -> Trip:
    connection = open_sidelane(side, math.inf)
    return echo(side, connection.send, connection.recv)


def sidelane_sleeping(side: Side) -> Trip:
    connection = open_sidelane(side, 0)
    return echo(side, connection.send, connection.recv)


def sidelane_in_place(side: Side) -> Trip:
    """The filling is not counted, so each side writes and checks only the two ends."""
    connection = open_sidelane(side, 0)

    def send(_: object) -> None:
        buffer = connection.alloc(side.size)
        with memoryview(buffer) as view:
            view[0] = view[-1] = 7
        connection.send(buffer)

    def recv() -> memoryview:
        message = connection.recv()
        assert message is not None
        view = memoryview(message)
        assert view[0] == view[-1] == 7
        return view

    return echo(side, send, recv)


def pipe(side: Side) -> Trip:
    return echo(side, side.pipe.send_bytes, side.pipe.recv_bytes)


def pyzmq_over(side: Side, address: str) -> Trip:
    socket: Any = zmq.Context.instance().socket(zmq.PAIR)
    if side.is_client:
        socket.connect(side.pipe.recv())
    else:
        socket.bind(address)
        side.pipe.send(socket.last_endpoint.decode())
    if side.size == SMALL:
        return echo(side, socket.send, socket.recv)
    return echo(side, lambda data: socket.send(data, copy=False), lambda: socket.recv(copy=False))


def pyzmq_ipc(side: Side) -> Trip:
    return pyzmq_over(side, f"ipc://{side.directory}/socket")


def pyzmq_tcp(side: Side) -> Trip:
    return pyzmq_over(side, "tcp://127.0.0.1:*")


class Small(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint8 * SMALL),)


def iceoryx2_spinning(side: Side) -> Trip:
    """It writes through bare addresses, which is quicker than its send_copy."""
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)

    def service(is_to_server: bool) -> Any:
        name = iceoryx2.ServiceName.new(f"{side.directory}/{is_to_server}")
        return node.service_builder(name).publish_subscribe(Small).open_or_create()

    # One after the other, and the server hears when the client is ready.
    if side.is_client:
        side.pipe.recv()
    publisher = service(side.is_client).publisher_builder().create()
    subscriber = service(not side.is_client).subscriber_builder().create()
    side.pipe.send(None)
    if not side.is_client:
        side.pipe.recv()
    payload, loan, receive = side.payload(), publisher.loan_uninit, subscriber.receive

    def send(source: Any) -> None:
        sample = loan()
        ctypes.memmove(sample.payload_ptr, source, SMALL)
        sample.assume_init().send()

    def ask() -> Any:
        send(payload)
        while (sample := receive()) is None:
            pass
        return sample

    def answer() -> None:
        while (sample := receive()) is None:
            pass
        send(sample.payload_ptr)

    return ask if side.is_client else answer


def bytes_of(answer: Any) -> bytes:
    if hasattr(answer, "payload_ptr"):
        return ctypes.string_at(answer.payload_ptr, SMALL)
    return bytes(answer)
