"""One module of a Torch7 network: its fields, read with suspicion, and the tensor that it takes."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from orchestrator.errors import BadInput
from orchestrator.importers.torch7_file import Damaged, Instance, Storage, Table, Tensor
from orchestrator.nets.shapes import Dims, Shape, describe

_LIBRARIES = ("nn", "cudnn")


@dataclass(frozen=True)
class Signal:
    """One example's shape. Torch7 numbers axes differently with and without a batch axis."""

    dims: Dims
    batched: bool

    @property
    def rank(self) -> int:
        return len(self.dims) + self.batched


Flow: TypeAlias = "Signal | list[Flow]"


def shape_of(flow: Flow) -> Shape:
    return [shape_of(part) for part in flow] if isinstance(flow, list) else flow.dims


def flow_of(shape: Shape, batched: bool) -> Flow:
    return (
        [flow_of(s, batched) for s in shape] if isinstance(shape, list) else Signal(shape, batched)
    )


@dataclass(frozen=True)
class Module:
    instance: Instance
    # As Lua would reach it: model.modules[2].modules[1].
    place: str = "model"

    def __str__(self) -> str:
        return f"{self.name} at {self.place}"

    @property
    def name(self) -> str:
        name = self.instance.name
        return name if name.isprintable() and len(name) < 80 else repr(name[:80])

    @property
    def kind(self) -> str | None:
        """The class without its library, if that is a standard one."""
        library, _, kind = self.instance.name.partition(".")
        return kind if library in _LIBRARIES else None

    def fail(self, message: str) -> NoReturn:
        raise BadInput(f"{self}: {message}")

    def get(self, key: str) -> Any:
        fields = self.instance.fields
        return fields.get(key) if isinstance(fields, Table) else None

    def flag(self, key: str, default: bool = False) -> bool:
        """In Lua, everything but false and nil is true."""
        return default if self.get(key) is None else self.get(key) is not False

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self.get(key)
        if type(value) not in (int, float) or not abs(value or 0) < 2**31:
            self.fail(f"its field {key} is missing or is not a sensible number.")
        return float(value or 0)

    def integer(self, key: str, default: int | None = None) -> int:
        if not (value := self.number(key, default)).is_integer():
            self.fail(f"its field {key} should be a whole number, found {value}.")
        return int(value)

    def sizes(self, key: str) -> list[int]:
        value = self.get(key)
        if not isinstance(value, Storage) or value.values.dtype.kind != "i":
            self.fail(f"its field {key} is not a list of sizes.")
        return list(value.values.tolist())

    def has(self, key: str) -> bool:
        return isinstance(value := self.get(key), Tensor) and bool(value.sizes)

    def tensor(self, key: str) -> torch.Tensor:
        if not self.has(key):
            self.fail(f"it has no {key}.")
        try:
            with np.errstate(all="ignore"):
                return torch.from_numpy(self.get(key).array().astype(np.float32))
        except Damaged as problem:
            self.fail(f"its {key} is corrupt: {problem}.")

    def children(self) -> list["Module"]:
        modules = self.get("modules")
        members = modules.sequence() if isinstance(modules, Table) else []
        if members is None or not all(isinstance(member, Instance) for member in members):
            self.fail("its field modules is not a list of modules.")
        return [Module(m, f"{self.place}.modules[{n}]") for n, m in enumerate(members, 1)]

    def signal(self, flow: Flow) -> Signal:
        if isinstance(flow, list):
            self.fail(f"needs one tensor, but the list {describe(shape_of(flow))} came in.")
        return flow

    def axis(self, dimension: int, signal: Signal) -> int:
        """Torch7's dimension as an axis of our tensors, which always have a batch."""
        axis = (dimension + signal.rank if dimension < 0 else dimension - 1) + (not signal.batched)
        if axis == 0 and signal.batched:
            self.fail("it works across the batch, so an example has no output of its own.")
        if not 1 <= axis <= len(signal.dims):
            self.fail(f"the input {describe(signal.dims)} has no dimension {dimension}.")
        return axis

    def resolved(self, sizes: list[int], signal: Signal) -> Dims:
        """`sizes` with its -1 filled in, if it holds exactly one example."""
        total, known = math.prod(signal.dims), math.prod(size for size in sizes if size != -1)
        dims = tuple(total // max(known, 1) if size == -1 else size for size in sizes)
        if not dims or math.prod(dims) != total or min(dims) < 1:
            self.fail(
                f"it reshapes to {describe(tuple(sizes[:8]))}, but an example here is "
                f"{describe(signal.dims)}. Either it reshapes across the batch, which cannot be "
                "imported, or the input shape is not the network's."
            )
        return dims
