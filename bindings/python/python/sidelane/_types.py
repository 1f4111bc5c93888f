"""What arguments may be."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias


class HasBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class HasArrayInterface(Protocol):
    """Before Python 3.12, NumPy's arrays do not declare their buffer protocol."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


class HasDLPack(Protocol):
    def __dlpack__(self) -> object: ...


BytesLike: TypeAlias = HasBuffer | HasArrayInterface
Lag: TypeAlias = Literal["hold", "skip", "latest", "disconnect"]
Start: TypeAlias = int | Literal["latest"] | None
Settings: TypeAlias = Mapping[str, str | int]
Pieces: TypeAlias = Iterable[Sequence[int]]
"""Each is an offset in the local window, one in the remote window, and a length."""
