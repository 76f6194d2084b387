"""Convolution, pooling and upsampling of N,C,H,W images."""

from typing import Literal, TypeAlias

from torch import nn

from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Count, Natural

Pair: TypeAlias = tuple[int, int]  # height first, as in PyTorch


def _pair(height: int | None, width: int) -> Pair:
    return (width if height is None else height, width)


class ImageLayer(Layer):
    nip: Count | None = None
    wi: Count | None = None
    hi: Count | None = None

    def image(self, shape: Shape, site: Site) -> Dims:
        dims = site.tensor(shape, "C,H,W")
        site.agree(dims, nip=(self.nip, dims[0]), hi=(self.hi, dims[1]), wi=(self.wi, dims[2]))
        return dims


class Windowed(ImageLayer):
    kw: Count
    kh: Count | None = None
    dw: Count | None = None
    dh: Count | None = None
    pw: Natural | None = None
    ph: Natural | None = None

    @property
    def kernel(self) -> Pair:
        return _pair(self.kh, self.kw)


def _slide(dims: Dims, span: Pair, stride: Pair, pad: Pair, site: Site, ceil: bool = False) -> Pair:
    """How many positions a window takes, down and across."""
    sides = []
    for side, k, d, p in zip(dims[1:], span, stride, pad, strict=True):
        count = (side + 2 * p - k + (d - 1) * ceil) // d + 1
        if count < 1:
            site.fail(
                f"a {span[0]}x{span[1]} window needs an input of at least "
                f"{max(span[0] - 2 * pad[0], 1)}x{max(span[1] - 2 * pad[1], 1)}, but "
                f"{describe(dims)} came in. Use a smaller window, more padding or less pooling.",
                "kw",
            )
        # A window that would start in the trailing padding is dropped.
        sides.append(count - (ceil and (count - 1) * d >= side + p))
    return sides[0], sides[1]


class Convolution(Windowed):
    nop: Size
    groups: Count = 1
    dilation: Count = 1
    bias: bool = True

    @property
    def stride(self) -> Pair:
        return _pair(self.dh, self.dw or 1)

    @property
    def span(self) -> Pair:
        height, width = self.kernel
        return self.dilation * (height - 1) + 1, self.dilation * (width - 1) + 1

    def padding(self, default: Pair) -> Pair:
        return (
            default[0] if self.ph is None else self.ph,
            default[1] if self.pw is None else self.pw,
        )

    def channels(self, dims: Dims, site: Site) -> Pair:
        nop = site.size(self.nop)
        if dims[0] % self.groups or nop % self.groups:
            site.fail(
                f"{self.groups} must divide the channels of the input {describe(dims)} and "
                f"nop ({nop}).",
                "groups",
            )
        return dims[0], nop


@LAYERS.register("conv")
class Conv(Convolution):
    # With `identity`, the first filters start by passing the input channels on unchanged.
    init: Literal["random", "identity"] = "random"

    def build(self, shape: Shape, site: Site) -> Built:
        dims = self.image(shape, site)
        nip, nop = self.channels(dims, site)
        if self.init == "identity" and self.groups > 1 and nop != nip:
            site.fail(f"with groups, identity needs nop to be the input's {nip} channels.", "init")
        pad = self.padding((self.span[0] // 2, self.span[1] // 2))
        sides = _slide(dims, self.span, self.stride, pad, site)
        module = nn.Conv2d(
            nip, nop, self.kernel, self.stride, pad, self.dilation, self.groups, self.bias
        )
        if self.init == "identity":
            nn.init.dirac_(module.weight.data[:nip], self.groups)
        return module, (nop, *sides)


@LAYERS.register("deconv")
class Deconv(Convolution):
    """By default the output's side is the input's times the stride, where the kernel allows."""

    adjw: Natural | None = None
    adjh: Natural | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        dims = self.image(shape, site)
        nip, nop = self.channels(dims, site)
        overlap = [max(k - d, 0) for k, d in zip(self.span, self.stride, strict=True)]
        pad = self.padding(((overlap[0] + 1) // 2, (overlap[1] + 1) // 2))
        extra, sides = [], []
        adjh = self.adjw if self.adjh is None else self.adjh
        for axis, (given, padded) in enumerate([(adjh, self.ph), (self.adjw, self.pw)]):
            stride = self.stride[axis]
            default = (2 * pad[axis] - self.span[axis]) % stride if padded is None else 0
            extra.append(default if given is None else given)
            if extra[axis] >= max(stride, self.dilation):
                site.fail(f"must be smaller than the stride ({stride}).", ("adjh", "adjw")[axis])
            sides.append(
                (dims[axis + 1] - 1) * stride - 2 * pad[axis] + self.span[axis] + extra[axis]
            )
        if min(sides) < 1:
            site.fail(f"leaves nothing of the input {describe(dims)}. Pad less.", "pw")
        module = nn.ConvTranspose2d(
            nip,
            nop,
            self.kernel,
            self.stride,
            pad,
            (extra[0], extra[1]),
            self.groups,
            self.bias,
            self.dilation,
        )
        return module, (nop, *sides)


class Pooling(Windowed):
    ceil: bool = False

    def geometry(self, shape: Shape, site: Site) -> tuple[Pair, Pair, Dims]:
        """Stride, padding and output shape."""
        dims = self.image(shape, site)
        stride = _pair(self.dh, self.dw) if self.dw else (self.dh or self.kernel[0], self.kw)
        pad = _pair(self.ph, self.pw or 0)
        if any(2 * p > k for p, k in zip(pad, self.kernel, strict=True)):
            site.fail(f"padding can be at most half of the {describe(self.kernel)} window.", "pw")
        return stride, pad, (dims[0], *_slide(dims, self.kernel, stride, pad, site, self.ceil))


@LAYERS.register("maxp")
class MaxPool(Pooling):
    def build(self, shape: Shape, site: Site) -> Built:
        stride, pad, output = self.geometry(shape, site)
        return nn.MaxPool2d(self.kernel, stride, pad, ceil_mode=self.ceil), output


@LAYERS.register("avgp")
class AveragePool(Pooling):
    count_padding: bool = True

    def build(self, shape: Shape, site: Site) -> Built:
        stride, pad, output = self.geometry(shape, site)
        return nn.AvgPool2d(self.kernel, stride, pad, self.ceil, self.count_padding), output


@LAYERS.register("global_avgp", "global_maxp")
class GlobalPool(ImageLayer):
    def build(self, shape: Shape, site: Site) -> Built:
        pool = nn.AdaptiveAvgPool2d if self.type == "global_avgp" else nn.AdaptiveMaxPool2d
        return nn.Sequential(pool(1), nn.Flatten()), self.image(shape, site)[:1]


@LAYERS.register("usample")
class Upsample(ImageLayer):
    wo: Count | None = None
    factor: Count | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        channels, height, width = dims = self.image(shape, site)
        if (self.wo is None) == (self.factor is None):
            site.fail("usample takes either wo, the output's side, or factor.")
        if self.wo and height != width:
            site.fail(f"needs a square image, but {describe(dims)} came in. Use factor.", "wo")
        if self.wo and self.wo % width:
            site.fail(f"{self.wo} is not a whole multiple of the side of {describe(dims)}.", "wo")
        factor = self.factor or (self.wo or width) // width
        # Plain "nearest" rounds to the wrong pixel for some factors, such as 41.
        module = nn.Upsample(scale_factor=factor, mode="nearest-exact")
        return module, (channels, height * factor, width * factor)


def spare_narrow_shortcuts(model: nn.Module) -> None:
    """With channels last, PyTorch 2.13 crashes in the backward pass of these layers on a CPU."""
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d) or layer.kernel_size != (1, 1):
            continue
        if layer.stride != (1, 1) and layer.in_channels < 12:
            vars(layer)["keeps_layout"] = True
            layer.register_forward_pre_hook(lambda _, inputs: tuple(x.contiguous() for x in inputs))
