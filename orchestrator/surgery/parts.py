"""Assembles a spec together with its weights, so that their names cannot drift apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Part:
    """A layer or a list of layers, and the state dict of the module that it builds."""

    spec: Any
    weights: dict[str, Tensor] = field(default_factory=dict)

    def weights_under(self, prefix: object) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": tensor for name, tensor in self.weights.items()}


def layer(kind: str, **keys: Any) -> Part:
    return Part({"type": kind, **keys})


def chain(parts: Sequence[Part]) -> Part:
    parts = parts or [layer("identity")]
    weights: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        weights |= part.weights_under(index)
    return Part([part.spec for part in parts], weights)


def container(kind: str, parts: Sequence[Part]) -> Part:
    """A `seq`, `branch` or `parallel`."""
    inner = chain(parts)
    return Part({"type": kind, "layers": inner.spec}, inner.weights)
