"""Fully connected layers, and the reshapes that lead into and out of them."""

import math
from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor, nn

from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Count


class ReshapeModule(nn.Module):
    def __init__(self, dims: Dims) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *self.dims)


@LAYERS.register("fc")
class FullyConnected(Layer):
    nop: Size
    nip: Count | None = None
    bias: bool = True

    def build(self, shape: Shape, site: Site) -> Built:
        *leading, features = site.tensor(shape, "F", "T,F")
        site.agree(shape, nip=(self.nip, features))
        nop = site.size(self.nop)
        return nn.Linear(features, nop, self.bias), (*leading, nop)


@LAYERS.register("flatten")
class Flatten(Layer):
    def build(self, shape: Shape, site: Site) -> Built:
        output = (math.prod(site.tensor(shape)),)
        return ReshapeModule(output), output


@LAYERS.register("reshape")
class Reshape(Layer):
    dir: Literal["4-2", "3-2", "2-4"] | None = None
    wo: Count | None = None
    ho: Count | None = None
    nop: Count | None = None
    shape: list[Count] | None = None
    nip: Count | None = None
    wi: Count | None = None
    hi: Count | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if [self.dir in ("4-2", "3-2"), bool(self.wo), bool(self.shape)].count(True) != 1:
            raise ValueError("reshape takes exactly one of dir: 4-2, dir: 3-2, wo or shape.")
        if self.ho and not self.wo:
            raise ValueError("ho is the height of an image, and needs its width, wo.")
        return self

    def build(self, shape: Shape, site: Site) -> Built:
        output = self._output(shape, site)
        site.agree(shape, nop=(self.nop, output[0]))
        return ReshapeModule(output), output

    def _output(self, shape: Shape, site: Site) -> Dims:
        size = math.prod(site.tensor(shape))
        if self.shape:
            if math.prod(self.shape) != size:
                site.fail(
                    f"holds {math.prod(self.shape)} values, but the input {describe(shape)} "
                    f"has {size}.",
                    "shape",
                )
            return tuple(self.shape)
        if self.wo:
            site.agree(shape, nip=(self.nip, site.tensor(shape, "F")[0]))
            height = self.ho or self.wo
            if size % (height * self.wo):
                site.fail(f"needs a multiple of {height}x{self.wo} values, not {size}.", "wo")
            return size // (height * self.wo), height, self.wo
        if self.dir == "4-2":
            channels, height, width = site.tensor(shape, "C,H,W")
            site.agree(shape, hi=(self.hi, height))
        else:
            width, channels = site.tensor(shape, "T,C")
        site.agree(shape, nip=(self.nip, channels), wi=(self.wi, width))
        return (size,)
