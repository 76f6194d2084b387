"""Layers that turn one tensor into a list, or a list into one tensor."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import torch
from pydantic import field_validator, model_validator
from torch import Tensor, nn

from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site

_OPERATIONS = {"addtable": operator.add, "multable": operator.mul, "subtable": operator.sub}


class JoinModule(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(list(inputs), self.axis)


class CombineModule(nn.Module):
    def __init__(self, operation: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.operation = operation

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return reduce(self.operation, inputs)


class SplitModule(nn.Module):
    def __init__(self, axis: int, lengths: list[Any]) -> None:
        super().__init__()
        self.axis, self.lengths = axis, lengths

    def forward(self, x: Tensor) -> list[Any]:
        return self._split(x, self.lengths)

    def _split(self, x: Tensor, lengths: list[Any]) -> list[Any]:
        parts = torch.split(x, [_total(length) for length in lengths], self.axis)
        return [
            self._split(part, length) if isinstance(length, list) else part
            for part, length in zip(parts, lengths, strict=True)
        ]


def _total(lengths: Any) -> int:
    return sum(map(_total, lengths)) if isinstance(lengths, list) else int(lengths)


def _resized(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[: axis - 1], size, *dims[axis:])


class AlongAxis(Layer):
    dim: int | None = None
    axis: int | None = None

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.dim is not None and self.axis is not None:
            raise ValueError("give dim (counted from 1) or axis (counted from 0), not both.")
        return self

    def tensor_axis(self, dims: Dims, site: Site, default: int | None = None) -> int:
        """The axis as PyTorch counts it, with the batch at 0."""
        key, given = ("dim", self.dim) if self.dim is not None else ("axis", self.axis)
        if given is None:
            return default or site.fail("a value is needed: channels are dim: 2.", "dim")
        axis = given + len(dims) + 1 if given < 0 else given - (key == "dim")
        if not 1 <= axis <= len(dims):
            problem = "is the batch" if axis == 0 else f"is not in the input Nx{describe(dims)}"
            site.fail(
                f"{key} {given} {problem}. dim counts from 1 and axis from 0, and both include "
                "the batch, so channels are dim: 2 or axis: 1.",
                key,
            )
        return axis


@LAYERS.register("join")
class Join(AlongAxis):
    def build(self, shape: Shape, site: Site) -> Built:
        parts = site.tensors(shape)
        axis = self.tensor_axis(parts[0], site)
        if len({(len(part), _resized(part, axis, 0)) for part in parts}) > 1:
            site.fail(f"needs inputs that differ only in dim {axis + 1}, not {describe(shape)}.")
        return JoinModule(axis), _resized(parts[0], axis, sum(part[axis - 1] for part in parts))


@LAYERS.register(*_OPERATIONS)
class Combine(Layer):
    def build(self, shape: Shape, site: Site) -> Built:
        parts = site.tensors(shape)
        if len(set(parts)) > 1:
            site.fail(f"needs inputs of equal shape, but {describe(shape)} came in.")
        return CombineModule(_OPERATIONS[self.type]), parts[0]


@LAYERS.register("recursive-split")
class RecursiveSplit(AlongAxis):
    spec: list[Any]

    @field_validator("spec")
    @classmethod
    def _holds_lengths(cls, spec: list[Any]) -> list[Any]:
        def valid(node: Any) -> bool:
            if isinstance(node, list):
                return bool(node) and all(map(valid, node))
            return type(node) is int and node > 0

        if not valid(spec):
            raise ValueError(f"should be a nested list of positive lengths, found {spec}.")
        return spec

    def build(self, shape: Shape, site: Site) -> Built:
        dims = site.tensor(shape)
        axis = self.tensor_axis(dims, site)
        if _total(self.spec) != dims[axis - 1]:
            site.fail(
                f"sums to {_total(self.spec)}, but the input {describe(dims)} needs "
                f"{dims[axis - 1]}.",
                "spec",
            )

        def shape_of(node: Any) -> Shape:
            return (
                list(map(shape_of, node)) if isinstance(node, list) else _resized(dims, axis, node)
            )

        return SplitModule(axis, self.spec), shape_of(self.spec)
