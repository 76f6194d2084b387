"""Layers that learn nothing. Surgery and import put them into specs."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Natural


class ChannelAffine(nn.Module):
    """x * scale + shift along axis 1. Both are buffers, so training leaves them alone."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, x: Tensor) -> Tensor:
        along_channels = (-1,) + (1,) * (x.dim() - 2)
        return torch.addcmul(self.shift.view(along_channels), x, self.scale.view(along_channels))


class ScaleModule(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class PadModule(nn.Module):
    def __init__(self, sides: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.sides, self.mode = sides, mode

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, self.sides, self.mode)


class RegroupModule(nn.Module):
    members: Tensor
    padding: Tensor

    def __init__(self, groups: list[list[int]]) -> None:
        super().__init__()
        width = max(map(len, groups))
        members = torch.tensor([group + [-1] * (width - len(group)) for group in groups])
        self.register_buffer("members", members.clamp(min=0), persistent=False)
        self.register_buffer("padding", members < 0, persistent=False)

    def forward(self, scores: Tensor) -> Tensor:
        return scores[..., self.members].masked_fill(self.padding, -torch.inf).logsumexp(-1)


@LAYERS.register("affine")
class Affine(Layer):
    def build(self, shape: Shape, site: Site) -> Built:
        channels = site.tensor(shape, "F", "C,H,W")[0]
        return ChannelAffine(torch.ones(channels), torch.zeros(channels)), shape


@LAYERS.register("scale")
class Scale(Layer):
    factor: float

    def build(self, shape: Shape, site: Site) -> Built:
        return ScaleModule(self.factor), site.tensor(shape)


@LAYERS.register("pad")
class Pad(Layer):
    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0
    mode: Literal["constant", "reflect", "replicate"] = "constant"

    def build(self, shape: Shape, site: Site) -> Built:
        channels, height, width = site.tensor(shape, "C,H,W")
        for side, ends in ((width, (self.left, self.right)), (height, (self.top, self.bottom))):
            if side + sum(min(end, 0) for end in ends) < 1:
                site.fail(f"crops all of the input {describe(shape)} away.")
            if self.mode == "reflect" and max(ends) >= side:
                site.fail(f"can reflect at most {side - 1} of the input {describe(shape)}.")
        module = PadModule((self.left, self.right, self.top, self.bottom), self.mode)
        return module, (channels, height + self.top + self.bottom, width + self.left + self.right)


@LAYERS.register("regroup")
class Regroup(Layer):
    groups: list[list[Natural]] = Field(min_length=1)

    def build(self, shape: Shape, site: Site) -> Built:
        (classes,) = site.tensor(shape, "F")
        if not all(group and max(group) < classes for group in self.groups):
            site.fail(f"each needs one or more of the positions 0 to {classes - 1}.", "groups")
        return RegroupModule(self.groups), (len(self.groups),)
