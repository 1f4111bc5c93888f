"""Arrays with their type and shape, through the buffer protocol and DLPack."""

import contextlib
import gc
import sys
from typing import Any

import numpy
import pytest

import sidelane
from support import MIB, PATIENCE, Pair, present

pytestmark = pytest.mark.parametrize("address", ["shm"], indirect=True)

TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
CUBE = numpy.arange(24 * 64, dtype=numpy.float32).reshape(4, 6, 64)


class OnlyDLPack:
    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    """One from before DLPack 1.0, which cannot say that memory is read-only."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, *, stream: None = None) -> Any:
        return self.array.__dlpack__()


def carried(pair: Pair, data: Any) -> sidelane.Message:
    pair[0].send(sidelane.Array(data))
    return present(pair[1].recv(PATIENCE))


def assert_same(got: Any, expected: Any) -> None:
    numpy.testing.assert_array_equal(got, expected, strict=True)


def test_every_type_travels(pair: Pair) -> None:
    for dtype in TYPES:
        sent = numpy.arange(6).reshape(2, 3).astype(dtype)
        array = carried(pair, sent).array()
        assert (array.dtype, array.shape) == (sent.dtype.name, (2, 3))
        assert_same(numpy.asarray(array), sent)
        assert_same(numpy.from_dlpack(array), sent)


@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack, OldDLPack])
def test_every_layout_travels(pair: Pair, wrap: Any) -> None:
    layouts = [CUBE, CUBE.T, CUBE[::-1, 1::2], CUBE[..., ::3], CUBE[:, :0], CUBE[1, 2, 3, ...]]
    for sent in [*layouts, CUBE[:, None, 2], numpy.ones((1,) * 30)]:
        assert_same(numpy.asarray(carried(pair, wrap(sent)).array()), sent)
        assert_same(numpy.from_dlpack(sidelane.Array(wrap(sent))), sent)


def test_both_ways_out_are_read_only_views_that_keep_the_message(pair: Pair) -> None:
    sent = numpy.arange(MIB // 8)
    message = carried(pair, sent)
    unused = sys.getrefcount(message)
    views = [numpy.asarray(message.array()), numpy.from_dlpack(message.array())]
    for view in views:
        assert numpy.shares_memory(view, numpy.frombuffer(message, numpy.uint8))
        assert not view.flags.writeable and view.ctypes.data % 64 == 0
    capsule = message.array().__dlpack__(max_version=(1, 0))
    assert sys.getrefcount(message) == unused + 3
    del capsule, views[0]
    assert sys.getrefcount(message) == unused + 1
    del message
    gc.collect()
    for _ in range(40):
        carried(pair, numpy.zeros_like(sent))
    assert_same(view, sent)


def test_an_imported_tensor_is_let_go_once(pair: Pair) -> None:
    sent = numpy.arange(10)
    producer: Any = OnlyDLPack(sent)
    unused = sys.getrefcount(sent)
    array = sidelane.Array(producer)
    assert sys.getrefcount(sent) == unused + 1
    pair[0].send(array)
    del array
    assert sys.getrefcount(sent) == unused


def test_a_tensor_whose_memory_has_the_wrong_sign_is_refused(pair: Pair) -> None:
    tensor: Any = OnlyDLPack(CUBE)
    tensor.is_neg = lambda: False
    assert_same(numpy.asarray(carried(pair, tensor).array()), CUBE)
    tensor.is_neg = lambda: True
    with pytest.raises(BufferError, match="resolve_neg"):
        sidelane.Array(tensor)


def test_a_consumer_that_may_write_gets_a_copy(pair: Pair) -> None:
    array = carried(pair, CUBE).array()
    # PyTorch asks as NumPy does, and then ignores that the answer is read-only.
    as_torch = {"__name__": "torch.utils.dlpack", "numpy": numpy, "array": array}
    for own in (
        numpy.asarray(array.copy()),
        numpy.from_dlpack(array, copy=True),
        numpy.from_dlpack(OldDLPack(array)),
        eval("numpy.from_dlpack(array)", as_torch),
    ):
        assert_same(own, CUBE)
        assert not numpy.shares_memory(own, numpy.asarray(array))
    assert array.readonly and not array.copy().readonly
    with pytest.raises(BufferError):
        array.__dlpack__(copy=False)


def test_an_array_is_filled_in_the_pool(pair: Pair) -> None:
    client, server = pair
    buffer = client.alloc_array(CUBE.shape, numpy.float32)
    view = numpy.from_dlpack(buffer.array())
    view[:] = CUBE
    with pytest.raises(BufferError):
        client.send(buffer)
    del view
    client.send(buffer)
    assert_same(numpy.asarray(present(server.recv(PATIENCE)).array()), CUBE)


def test_a_type_that_numpy_lacks_travels_by_dlpack(pair: Pair) -> None:
    array = carried(pair, pair[0].alloc_array(3, "torch.bfloat16").array()).array()
    assert (array.dtype, array.shape) == ("bfloat16", (3,))
    for convert in (memoryview, numpy.asarray):
        with pytest.raises(BufferError, match="DLPack"):
            convert(array)


def test_a_type_can_be_spelt_as_for_numpy(pair: Pair) -> None:
    spellings: list[Any] = [*TYPES, float, int, complex, bool, "<f4", "double", numpy.longlong]
    for dtype in spellings:
        assert numpy.asarray(pair[0].alloc_array(3, dtype).array()).dtype == numpy.dtype(dtype)
    for unfit in (object, "O", ">f4", str, "i4,f4", "nonsense", "torch.float"):
        with pytest.raises(TypeError, match="must be one of"):
            pair[0].alloc_array(3, unfit)


def test_what_is_no_plain_array_is_refused(pair: Pair) -> None:
    others: list[Any] = [numpy.zeros(2, dtype) for dtype in ("O", ">i4", "U2", "i4,f4")]
    others.append([1, 2])
    for other in others:
        with pytest.raises(TypeError):
            sidelane.Array(other)
    for shape in ([-1], [1 << 62, 4], [1] * 65):
        with pytest.raises(ValueError, match="shape"):
            pair[0].alloc_array(shape, "int8")


def test_no_type_that_a_peer_names_gives_python_objects(pair: Pair) -> None:
    good, found = bytes(carried(pair, numpy.zeros(2, numpy.int64))), set()
    for kind in range(256):
        pair[0].send(good[:4] + bytes([kind]) + good[5:])
        with contextlib.suppress(ValueError):
            found.add(numpy.asarray(present(pair[1].recv(PATIENCE)).array()).dtype.name)
    assert found == {"int64", "uint64", "float64", "complex64"}


def test_a_damaged_array_is_an_error_or_stays_within_its_message(pair: Pair) -> None:
    good = bytes(carried(pair, numpy.zeros((2, 3), numpy.int16)))
    changed = [good[:at] + bytes([to]) + good[at + 1 :] for at in range(24) for to in (0, 7, 255)]
    refused = 0
    for bad in [b"", good[:7], good[:-1], good + b"x", *changed]:
        pair[0].send(bad)
        try:
            assert len(bytes(present(pair[1].recv(PATIENCE)).array())) == len(bad) - 64
        except ValueError:
            refused += 1
    assert refused > 40
