"""Reads what Torch7's `torch.save` wrote, in binary or text mode, as inert Python values."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import BadInput

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN, _FUNCTION = range(7)
_SHARED_FUNCTIONS = (7, 8)
_START = re.compile(rb"[1-8](\r?\n)|[\x01-\x08]\0\0\0")
_ARRAY_CLASS = re.compile(
    r"torch\.(Cuda|Cl)?(Byte|Char|Short|Int|Long|Half|Float|Double)?(Tensor|Storage)"
)
_ELEMENTS = {"Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Half": "<f2"}
_MAX_DEPTH = 200
_MAX_RANK = 32


class Damaged(Exception):
    """The bytes are not what Torch7 writes."""


class Table(dict[Any, Any]):
    """Compared by identity, as in Lua, so that it can be a key and can hold itself."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def sequence(self) -> list[Any] | None:
        """The values, if the keys are 1 to n."""
        keys = range(1, len(self) + 1)
        return [self[key] for key in keys] if all(key in self for key in keys) else None


@dataclass(eq=False, repr=False)
class Instance:
    name: str
    fields: Any = None


@dataclass(eq=False, repr=False)
class Storage:
    values: NDArray[Any]


@dataclass(eq=False, repr=False)
class Tensor:
    """A view of a storage. Most are scratch buffers, so none is checked or copied until used."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: NDArray[Any]

    def array(self) -> NDArray[Any]:
        if not self.sizes:
            return self.storage[:0]
        reach = sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))
        if min(*self.sizes, self.offset + 1) < 1 or min(self.strides) < 0:
            raise Damaged("a tensor has a negative size, stride or offset")
        if max(self.offset + reach + 1, math.prod(self.sizes)) > len(self.storage):
            raise Damaged("a tensor is larger than its storage")
        pairs = zip(self.sizes, self.strides, strict=True)
        steps = [step * self.storage.itemsize * (size > 1) for size, step in pairs]
        return np.lib.stride_tricks.as_strided(
            self.storage[self.offset :], self.sizes, steps
        ).copy()


def is_torch7(content: bytes) -> bool:
    return bool(_START.match(content))


def read_torch7(content: bytes, source: object) -> Any:
    """Numbers are floats, functions are None, and other values are of the classes above."""
    if not (start := _START.match(content)):
        raise BadInput(f"{source} is not a Torch7 file.")
    streams = [_Stream(content, "<i8"), _Stream(content, "<i4")]
    if line_end := start[1]:
        streams = [_Text(content.replace(line_end, b"\n"))]
    problems = []
    # Nothing tells whether the writer's longs had 8 bytes or, as on Windows, 4.
    for stream in streams:
        try:
            return _Reader(stream).value(0)
        except Damaged as problem:
            problems.append((stream.position, str(problem)))
    position, reason = max(problems)
    raise BadInput(
        f"{source} is cut or corrupt near byte {position:,}: {reason}. Copy or save it again."
    )


@dataclass
class _Stream:
    """Reads the binary mode."""

    content: bytes
    long: str = "<i8"
    position: int = 0

    def numbers(self, count: int, dtype: str) -> NDArray[Any]:
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def take(self, size: int) -> memoryview:
        left = len(self.content) - self.position
        if not 0 <= size <= left:
            raise Damaged(f"{size:,} more bytes are called for, and {left:,} are left")
        self.position += size
        return memoryview(self.content)[self.position - size : self.position]

    def integer(self, dtype: str = "<i4") -> int:
        return int(self.numbers(1, dtype)[0])

    def string(self) -> str:
        raw = self.numbers(self.integer(), "u1").tobytes()
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return raw.decode("latin1")


class _Text(_Stream):
    def numbers(self, count: int, dtype: str) -> NDArray[Any]:
        if count == 0:
            return np.empty(0, dtype)
        if dtype in ("u1", "i1"):
            raw = super().numbers(count, dtype)
            self.position += self.content.startswith(b"\n", self.position)
            return raw
        while self.content.startswith(b"\n", self.position):
            self.position += 1
        end = self.content.find(b"\n", self.position)
        if end < 0:
            raise Damaged("it ends in the middle of a value")
        words = bytes(self.take(end + 1 - self.position)).split()
        if len(words) != count:
            raise Damaged(f"a line should have {count:,} number(s), and has {len(words):,}")
        try:
            with np.errstate(over="ignore"):
                return np.array(list(map(float if "f" in dtype else int, words)), dtype)
        except (ValueError, OverflowError):
            raise Damaged("a line should hold numbers, and does not") from None


class _Reader:
    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        self._seen: dict[int, Any] = {}

    def value(self, depth: int) -> Any:
        stream = self._stream
        if depth > _MAX_DEPTH:
            raise Damaged(f"values nest over {_MAX_DEPTH} deep, as only nngraph models do")
        tag = stream.integer()
        if tag == _NIL:
            return None
        if tag == _NUMBER:
            return float(stream.numbers(1, "<f8")[0])
        if tag == _STRING:
            return stream.string()
        if tag == _BOOLEAN:
            return stream.integer() == 1
        if tag not in (_TABLE, _OBJECT, _FUNCTION, *_SHARED_FUNCTIONS):
            raise Damaged(f"{tag} is no type of value")
        if tag != _FUNCTION:
            if (identity := stream.integer()) in self._seen:
                return self._seen[identity]
            self._seen[identity] = None
            if tag in (_TABLE, _OBJECT):
                return (self._table if tag == _TABLE else self._object)(identity, depth + 1)
        stream.string()  # bytecode
        self.value(depth + 1)  # upvalues
        return None

    def _table(self, identity: int, depth: int) -> Table:
        table = self._seen[identity] = Table()
        for _ in range(self._stream.integer()):
            key = self.value(depth)
            table[key] = self.value(depth)
        return table

    def _object(self, identity: int, depth: int) -> Any:
        stream = self._stream
        version = name = stream.string()
        if name.startswith("V "):
            name = stream.string()
        if not (array := _ARRAY_CLASS.fullmatch(name)):
            instance = self._seen[identity] = Instance(name)
            instance.fields = self.value(depth)
            if name == "nn.DataParallelTable" and version in ("V 2", "V 3"):
                instance.fields = self.value(depth)  # The first table only listed the GPUs.
        elif array[3] == "Tensor":
            self._seen[identity] = self._tensor(depth)
        else:
            dtype = (_ELEMENTS | {"Long": stream.long, "Double": "<f8"}).get(array[2], "<f4")
            self._seen[identity] = Storage(stream.numbers(stream.integer(stream.long), dtype))
        return self._seen[identity]

    def _tensor(self, depth: int) -> Tensor:
        stream = self._stream
        if not 0 <= (rank := stream.integer()) <= _MAX_RANK:
            raise Damaged(f"a tensor claims {rank:,} dimensions")
        sizes, strides = (tuple(stream.numbers(rank, stream.long).tolist()) for _ in range(2))
        offset, storage = stream.integer(stream.long) - 1, self.value(depth)
        if storage is not None and not isinstance(storage, Storage):
            raise Damaged("a tensor has no storage")
        return Tensor(sizes, strides, offset, storage.values if storage else np.empty(0))
