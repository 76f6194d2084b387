"""Convolution and pooling over time, on N,T,C input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Count


class TemporalConv(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2)).transpose(1, 2)


class CausalConv(TemporalConv):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, (0, 0, self.kernel_size[0] - 1, 0)))


class TemporalMaxPool(nn.MaxPool1d):
    def forward(self, input: Tensor) -> Tensor:
        pooled: Tensor = super().forward(input.transpose(1, 2))
        return pooled.transpose(1, 2)


class OverTime(nn.Module):
    def __init__(self, average: bool) -> None:
        super().__init__()
        self.average = average

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1) if self.average else x.amax(1)


class LengthsModule(nn.Module):
    def __init__(self, pad: float) -> None:
        super().__init__()
        self.pad = pad

    def forward(self, x: Tensor) -> list[Tensor]:
        real = (x != self.pad).reshape(*x.shape[:2], -1).any(2)
        return [x, (real * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1)]


class TemporalLayer(Layer):
    kw: Count
    nip: Count | None = None
    wi: Count | None = None

    def steps_and_channels(
        self, shape: Shape, stride: int, site: Site, pad: int = 0
    ) -> tuple[int, int]:
        steps, channels = site.tensor(shape, "T,C")
        site.agree(shape, nip=(self.nip, channels), wi=(self.wi, steps))
        if steps + pad < self.kw:
            site.fail(f"needs at least {self.kw} time steps, but {describe(shape)} came in.", "kw")
        return (steps + pad - self.kw) // stride + 1, channels


@LAYERS.register("conv1")
class Conv1(TemporalLayer):
    nop: Size
    dw: Count = 1
    bias: bool = True
    # Pads the start with zeros, so that a step sees only itself and earlier ones.
    causal: bool = False

    def build(self, shape: Shape, site: Site) -> Built:
        steps, channels = self.steps_and_channels(shape, self.dw, site, (self.kw - 1) * self.causal)
        nop = site.size(self.nop)
        kind = CausalConv if self.causal else TemporalConv
        return kind(channels, nop, self.kw, self.dw, bias=self.bias), (steps, nop)


@LAYERS.register("maxp1")
class MaxPool1(TemporalLayer):
    dw: Count | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        stride = self.dw or self.kw
        return TemporalMaxPool(self.kw, stride), self.steps_and_channels(shape, stride, site)


@LAYERS.register("global_avgp1", "global_maxp1")
class GlobalPool1(Layer):
    def build(self, shape: Shape, site: Site) -> Built:
        return OverTime(self.type == "global_avgp1"), site.tensor(shape, "T,C")[1:]


@LAYERS.register("lengths")
class Lengths(Layer):
    """Yields the input and each example's length without its trailing steps of `pad` alone."""

    pad: float = 0.0

    def build(self, shape: Shape, site: Site) -> Built:
        return LengthsModule(self.pad), [site.tensor(shape, "T", "T,C"), ()]
