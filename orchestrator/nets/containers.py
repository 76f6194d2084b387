"""Layers that hold other layers."""

from typing import Any

from pydantic import Field
from torch import Tensor, nn

from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Spec
from orchestrator.schema import Count


class ParallelModule(nn.ModuleList):
    def forward(self, inputs: list[Any]) -> list[Any]:
        return [module(part) for module, part in zip(self, inputs, strict=True)]


class BranchModule(nn.ModuleList):
    def forward(self, x: Any) -> list[Any]:
        return [module(x) for module in self]


class ResidualModule(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


class Container(Layer):
    layers: list[Spec] = Field(min_length=1)

    def build_each(self, shapes: list[Shape], site: Site) -> tuple[list[nn.Module], list[Shape]]:
        pairs = enumerate(zip(self.layers, shapes, strict=True))
        built = [site.build(node, shape, f"layers.{index}") for index, (node, shape) in pairs]
        return [module for module, _ in built], [shape for _, shape in built]


@LAYERS.register("seq")
class Seq(Container):
    def build(self, shape: Shape, site: Site) -> Built:
        return site.chain(self.layers, shape, "layers")


@LAYERS.register("parallel")
class Parallel(Container):
    def build(self, shape: Shape, site: Site) -> Built:
        if not isinstance(shape, list) or len(shape) != len(self.layers):
            site.fail(
                f"needs a list of {len(self.layers)} inputs, one per layer, but {describe(shape)} "
                "came in. To give one input to several layers, use branch."
            )
        modules, shapes = self.build_each(shape, site)
        return ParallelModule(modules), shapes


@LAYERS.register("branch")
class Branch(Container):
    def build(self, shape: Shape, site: Site) -> Built:
        modules, shapes = self.build_each([shape] * len(self.layers), site)
        return BranchModule(modules), shapes


@LAYERS.register("repeat")
class Repeat(Container):
    times: Count

    def build(self, shape: Shape, site: Site) -> Built:
        copies = []
        for _ in range(self.times):
            module, shape = site.chain(self.layers, shape, "layers")
            copies.append(module)
        return nn.Sequential(*copies), shape


@LAYERS.register("residual")
class Residual(Container):
    shortcut: Spec | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        source = site.tensor(shape)
        body, output = site.chain(self.layers, source, "layers")
        target = site.tensor(output)
        if self.shortcut is None:
            return ResidualModule(body, _projection(source, target, site)), target
        shortcut, reached = site.build(self.shortcut, source, "shortcut")
        if reached != target:
            site.fail(f"gives {describe(reached)}, but {describe(target)} is needed.", "shortcut")
        return ResidualModule(body, shortcut), target


def _projection(source: Dims, target: Dims, site: Site) -> nn.Module:
    if source == target:
        return nn.Identity()
    if len(source) == len(target) == 3:
        down, across = _stride(source[1], target[1]), _stride(source[2], target[2])
        if down and across:
            return nn.Conv2d(source[0], target[0], 1, stride=(down, across), bias=False)
    elif source[:-1] == target[:-1] and source and target:
        return nn.Linear(source[-1], target[-1], bias=False)
    return site.fail(
        f"no projection takes the input {describe(source)} to {describe(target)}, which the "
        "layers give. Pad them, or write a shortcut."
    )


def _stride(side: int, wanted: int) -> int | None:
    """The stride at which a 1x1 convolution leaves `wanted` positions."""
    stride = -(-side // wanted)
    return stride if (side - 1) // stride + 1 == wanted else None
