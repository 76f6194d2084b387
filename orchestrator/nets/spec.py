"""What a layer is, and the place in the spec where it is built."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, NoReturn, TypeAlias

from pydantic import PlainSerializer, PlainValidator, TypeAdapter
from torch import nn

from orchestrator.errors import BadInput
from orchestrator.nets.limits import MAX_LAYERS, MAX_VALUES_PER_EXAMPLE, is_allocation_failure
from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.schema import Config, ConfigRegistry, Count

Built: TypeAlias = tuple[nn.Module, Shape]
Size: TypeAlias = Count | Literal["auto"]


class Layer(Config):
    type: str

    @abstractmethod
    def build(self, shape: Shape, site: "Site") -> Built:
        """The module for an input of this shape, and the shape of its output."""


LAYERS: ConfigRegistry[Layer] = ConfigRegistry("layer", "type", __package__)
# A plain list stays a list, so that paths in messages are the paths that the user wrote.
Node: TypeAlias = "Layer | list[Node]"


def _validate_node(given: Any) -> Node:
    if isinstance(given, list):
        return _node_list().validate_python(given)
    return LAYERS.validate(given)


def dump_node(node: Node) -> Any:
    if isinstance(node, list):
        return [dump_node(child) for child in node]
    return node.model_dump(mode="json", exclude_unset=True)


Spec = Annotated[Any, PlainValidator(_validate_node), PlainSerializer(dump_node)]


@cache
def _node_list() -> TypeAdapter[list[Any]]:
    return TypeAdapter(list[Spec])


@dataclass
class Row:
    """One line of the table that `check` prints."""

    path: str
    type: str
    depth: int
    output_shape: Shape = ()
    parameters: int = 0


@dataclass(frozen=True)
class Site:
    """Where a layer stands in the spec. It builds children and words errors."""

    path: str
    auto_size: int | None
    rows: list[Row] = field(default_factory=list)
    depth: int = 0

    def build(self, node: Node, shape: Shape, key: str | int) -> Built:
        """Builds the child that the spec holds under `key`."""
        path = f"{self.path}.{key}"
        row = Row(path, "seq" if isinstance(node, list) else node.type, self.depth)
        self.rows.append(row)
        inner = replace(self, path=path, depth=self.depth + 1)
        if len(self.rows) > MAX_LAYERS:
            inner.fail(f"the network has more than {MAX_LAYERS:,} layers, which is the limit.")
        try:
            module, output = (
                inner.chain(node, shape) if isinstance(node, list) else node.build(shape, inner)
            )
        except (RuntimeError, MemoryError, TypeError, OverflowError) as error:
            if not is_allocation_failure(error):
                raise
            inner.fail("its weights are too large to allocate. Make it narrower.")
        if isinstance(output, tuple) and math.prod(output) > MAX_VALUES_PER_EXAMPLE:
            inner.fail(
                f"its output of {describe(output)} is past the limit of "
                f"{MAX_VALUES_PER_EXAMPLE:,} values for one example. Make it smaller."
            )
        row.output_shape = output
        row.parameters = count_parameters(module)
        return module, row.output_shape

    def chain(self, nodes: list[Node], shape: Shape, key: str = "") -> tuple[nn.Sequential, Shape]:
        """Builds the children under `key`, each feeding the next."""
        modules = []
        for index, node in enumerate(nodes):
            module, shape = self.build(node, shape, f"{key}.{index}" if key else index)
            modules.append(module)
        return nn.Sequential(*modules), shape

    def fail(self, message: str, key: str | None = None) -> NoReturn:
        raise BadInput(f"{self.path}{f'.{key}' if key else ''}: {message}")

    def tensor(self, shape: Shape, *layouts: str) -> Dims:
        """`shape`, if it is one tensor in one of the layouts, written like "C,H,W"."""
        if isinstance(shape, list):
            self.fail(
                f"needs one tensor, but the list {describe(shape)} came in. "
                "Put join or addtable before it."
            )
        if layouts and len(shape) not in [len(layout.split(",")) for layout in layouts]:
            needed = " or ".join(f"N,{layout}" for layout in layouts)
            hint = " Put {type: reshape, dir: 4-2} before it." * (
                "F" in layouts and len(shape) == 3
            )
            self.fail(f"needs an input shaped {needed}, but Nx{describe(shape)} came in.{hint}")
        return shape

    def tensors(self, shape: Shape) -> list[Dims]:
        """`shape`, if it is a flat list of tensors."""
        if not isinstance(shape, list) or any(isinstance(part, list) for part in shape):
            self.fail(
                f"needs a flat list of tensors, but {describe(shape)} came in. "
                "branch and recursive-split make lists."
            )
        return [self.tensor(part) for part in shape]

    def agree(self, shape: Shape, **sizes: tuple[int | None, int]) -> None:
        """Checks sizes that the user may state, each as (given, inferred)."""
        for key, (given, inferred) in sizes.items():
            if given is not None and given != inferred:
                self.fail(
                    f"is {given}, but the input {describe(shape)} needs {inferred}. "
                    "Correct it, or leave it out to have it inferred.",
                    key,
                )

    def size(self, given: Size, key: str = "nop") -> int:
        if given != "auto":
            return given
        if self.auto_size is None:
            self.fail("'auto' has no meaning for this task. Give a number.", key)
        return self.auto_size


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
