"""The two layers that Progressive GANs add (Karras et al., 2018)."""

import torch
from torch import Tensor, nn

from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Count, Positive


class PixelNormModule(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + self.eps)


class MinibatchStddevModule(nn.Module):
    def __init__(self, group: int | None) -> None:
        super().__init__()
        self.group = group
        if group:
            self.why_untraceable = "the groups of minibatch_stddev depend on the batch size"

    def forward(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        group = count
        if self.group is not None:
            group = next(size for size in range(self.group, 0, -1) if count % size == 0)
        # Example i falls in group i mod (count / group).
        variance = x.unflatten(0, (group, -1)).var(0, correction=0)
        spread = (variance + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        return torch.cat([x, spread.repeat(group, 1, height, width)], 1)


@LAYERS.register("pixelnorm")
class PixelNorm(Layer):
    eps: Positive = 1e-8

    def build(self, shape: Shape, site: Site) -> Built:
        return PixelNormModule(self.eps), site.tensor(shape, "F", "C,H,W")


@LAYERS.register("minibatch_stddev")
class MinibatchStddev(Layer):
    group: Count | None = 4

    def build(self, shape: Shape, site: Site) -> Built:
        channels, *sides = site.tensor(shape, "C,H,W")
        return MinibatchStddevModule(self.group), (channels + 1, *sides)
