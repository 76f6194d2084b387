"""Layers that keep their input's shape: activations, dropout and identity."""

from abc import abstractmethod
from collections.abc import Callable

from torch import nn

from orchestrator.nets.lists import AlongAxis
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Fraction

_WITHOUT_OPTIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "hardswish": nn.Hardswish,
}


class Pointwise(Layer):
    @abstractmethod
    def module(self) -> nn.Module: ...

    def build(self, shape: Shape, site: Site) -> Built:
        return self.module(), site.tensor(shape)


@LAYERS.register(*_WITHOUT_OPTIONS)
class Activation(Pointwise):
    def module(self) -> nn.Module:
        return _WITHOUT_OPTIONS[self.type]()


@LAYERS.register("leakyrelu")
class LeakyRelu(Pointwise):
    slope: float = 0.01

    def module(self) -> nn.Module:
        return nn.LeakyReLU(self.slope)


@LAYERS.register("elu")
class Elu(Pointwise):
    alpha: float = 1.0

    def module(self) -> nn.Module:
        return nn.ELU(self.alpha)


@LAYERS.register("thres")
class Threshold(Pointwise):
    threshold: float = 0.0
    value: float = 1e-6

    def module(self) -> nn.Module:
        return nn.Threshold(self.threshold, self.value)


@LAYERS.register("dropout")
class Dropout(Pointwise):
    ratio: Fraction = 0.5

    def module(self) -> nn.Module:
        return nn.Dropout(self.ratio)


@LAYERS.register("prelu")
class Prelu(Layer):
    per_channel: bool = False

    def build(self, shape: Shape, site: Site) -> Built:
        dims = site.tensor(shape, "F", "C,H,W") if self.per_channel else site.tensor(shape)
        return nn.PReLU(dims[0] if self.per_channel else 1), shape


@LAYERS.register("logsoftmax", "softmax")
class Softmax(AlongAxis):
    """Over the channels of an image, and otherwise over the last axis."""

    def build(self, shape: Shape, site: Site) -> Built:
        dims = site.tensor(shape)
        axis = self.tensor_axis(dims, site, default=1 if len(dims) == 3 else len(dims))
        return (nn.LogSoftmax if self.type == "logsoftmax" else nn.Softmax)(axis), shape


@LAYERS.register("identity")
class Identity(Layer):
    def build(self, shape: Shape, site: Site) -> Built:
        return nn.Identity(), shape
