"""Convolution and pooling over time, on N,T,C input."""

from torch import Tensor, nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Count


class TemporalConv(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2)).transpose(1, 2)


class TemporalMaxPool(nn.MaxPool1d):
    def forward(self, input: Tensor) -> Tensor:
        pooled: Tensor = super().forward(input.transpose(1, 2))
        return pooled.transpose(1, 2)


class TemporalLayer(Layer):
    kw: Count
    nip: Count | None = None
    wi: Count | None = None

    def steps_and_channels(self, shape: Shape, stride: int, site: Site) -> tuple[int, int]:
        steps, channels = site.tensor(shape, "T,C")
        site.agree(shape, nip=(self.nip, channels), wi=(self.wi, steps))
        if steps < self.kw:
            site.fail(f"needs at least {self.kw} time steps, but {describe(shape)} came in.", "kw")
        return (steps - self.kw) // stride + 1, channels


@LAYERS.register("conv1")
class Conv1(TemporalLayer):
    nop: Size
    dw: Count = 1
    bias: bool = True

    def build(self, shape: Shape, site: Site) -> Built:
        steps, channels = self.steps_and_channels(shape, self.dw, site)
        nop = site.size(self.nop)
        return TemporalConv(channels, nop, self.kw, self.dw, bias=self.bias), (steps, nop)


@LAYERS.register("maxp1")
class MaxPool1(TemporalLayer):
    dw: Count | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        stride = self.dw or self.kw
        return TemporalMaxPool(self.kw, stride), self.steps_and_channels(shape, stride, site)
