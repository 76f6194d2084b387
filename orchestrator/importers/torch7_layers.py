"""Torch7's modules that hold no others, as layers of a spec."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from orchestrator.importers.torch7_module import Module, Signal
from orchestrator.nets.shapes import Dims
from orchestrator.surgery.specs import Part, layer


@dataclass(frozen=True)
class Reshaped:
    """Layers after which Torch7's tensor may have gained or lost its batch axis."""

    parts: list[Part]
    batched: bool


Converter: TypeAlias = Callable[[Module, Signal], list[Part] | Reshaped]
CONVERTERS: dict[str, Converter] = {}
# These keep the shape of their input.
POINTWISE: set[str] = set()
# The layer's type, and for each of its keys Torch7's field and that field's default.
_ACTIVATIONS: dict[str, tuple[str, dict[str, tuple[str, float | None]]]] = {
    **{kind: (kind.lower(), {}) for kind in ("ReLU", "ReLU6", "Tanh", "Sigmoid")},
    "Threshold": ("thres", {"threshold": ("threshold", None), "value": ("val", None)}),
    "LeakyReLU": ("leakyrelu", {"slope": ("negval", 0.01)}),
    "ELU": ("elu", {"alpha": ("alpha", 1)}),
    "MulConstant": ("scale", {"factor": ("constant_scalar", None)}),
}
_PADDINGS = {"Zero": "constant", "Reflection": "reflect", "Replication": "replicate"}


def _converts(*kinds: str, pointwise: bool = False) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        POINTWISE.update(kinds if pointwise else ())
        return converter

    return register


def _weighted(module: Module, spec: dict[str, Any], weight: torch.Tensor) -> list[Part]:
    if module.has("bias"):
        return [Part(spec, {"weight": weight, "bias": module.tensor("bias")})]
    return [Part({**spec, "bias": False}, {"weight": weight})]


def window_of(module: Module, stride: tuple[int, int] = (1, 1)) -> dict[str, Any]:
    padding = module.integer("padding", 0)
    return {
        "kw": module.integer("kW"),
        "kh": module.integer("kH"),
        "dw": module.integer("dW", stride[0]),
        "dh": module.integer("dH", stride[1]),
        # Torch7 lets the single field of old files win.
        "pw": padding or module.integer("padW", 0),
        "ph": padding or module.integer("padH", 0),
    }


@_converts("Linear")
def _linear(module: Module, _: Signal) -> list[Part]:
    weight = module.tensor("weight")
    return _weighted(module, {"type": "fc", "nop": len(weight)}, weight)


@_converts(
    "SpatialConvolution",
    "SpatialConvolutionMM",
    "SpatialDilatedConvolution",
    "SpatialFullConvolution",
)
def _convolution(module: Module, _: Signal) -> list[Part]:
    spec = {"type": "conv", "nop": module.integer("nOutputPlane"), **window_of(module)}
    dilation = module.integer("dilationW", 1)
    if module.integer("dilationH", 1) != dilation:
        module.fail("its dilation differs across and down, which is not supported.")
    options = {"groups": module.integer("groups", 1), "dilation": dilation}
    spec |= {key: value for key, value in options.items() if value != 1}
    if module.kind == "SpatialFullConvolution":
        spec.update(type="deconv", adjw=module.integer("adjW", 0), adjh=module.integer("adjH", 0))
    return _weighted(module, spec, module.tensor("weight"))


@_converts("TemporalConvolution")
def _temporal_convolution(module: Module, _: Signal) -> list[Part]:
    weight, kw = module.tensor("weight"), module.integer("kW")
    if kw < 1 or weight[0].numel() % kw:
        module.fail(f"its weight does not hold {kw} time steps.")
    spec = {"type": "conv1", "nop": len(weight), "kw": kw, "dw": module.integer("dW", 1)}
    return _weighted(module, spec, weight.reshape(len(weight), kw, -1).transpose(1, 2))


@_converts("TemporalMaxPooling")
def _temporal_pooling(module: Module, _: Signal) -> list[Part]:
    kw = module.integer("kW")
    return [layer("maxp1", kw=kw, dw=module.integer("dW", kw))]


@_converts("SpatialMaxPooling")
def _max_pooling(module: Module, _: Signal) -> list[Part]:
    window = window_of(module, (module.integer("kW"), module.integer("kH")))
    return [layer("maxp", **window, ceil=module.flag("ceil_mode"))]


@_converts("SpatialAveragePooling")
def _average_pooling(module: Module, _: Signal) -> list[Part]:
    window, mode = window_of(module), module.get("mode")
    counted = module.flag("count_include_pad", not (isinstance(mode, str) and "EXCLUDE" in mode))
    pool = layer("avgp", **window, ceil=module.flag("ceil_mode"), count_padding=counted)
    if module.flag("divide", True):
        return [pool]
    return [pool, layer("scale", factor=window["kw"] * window["kh"])]


@_converts("SpatialUpSamplingNearest")
def _upsampling(module: Module, _: Signal) -> list[Part]:
    return [layer("usample", factor=module.integer("scale_factor"))]


@_converts(*(f"Spatial{kind}Padding" for kind in _PADDINGS))
def _padding(module: Module, _: Signal) -> list[Part]:
    sides = {side: module.integer(f"pad_{side[0]}") for side in ("left", "right", "top", "bottom")}
    mode = _PADDINGS[str(module.kind).removeprefix("Spatial").removesuffix("Padding")]
    return [layer("pad", **sides, mode=mode)]


@_converts("BatchNormalization", "SpatialBatchNormalization", pointwise=True)
def _batch_norm(module: Module, _: Signal) -> list[Part]:
    saved_eps = module.number("eps", 1e-5)
    if module.has("running_std") and not module.has("running_var"):
        # It holds 1 / sqrt(variance + eps).
        spread = module.tensor("running_std").double() ** -2
    else:
        spread = module.tensor("running_var").double() + saved_eps
    eps, affine = saved_eps or 1e-12, module.has("weight")
    weights = {key: module.tensor(key) for key in ("running_mean", *("weight", "bias") * affine)}
    weights |= {"running_var": (spread - eps).float(), "num_batches_tracked": torch.tensor(0)}
    kind = "bn" if module.kind == "BatchNormalization" else "spatialbn"
    momentum = module.number("momentum", 0.1)
    return [Part({"type": kind, "eps": eps, "momentum": momentum, "affine": affine}, weights)]


@_converts(*_ACTIVATIONS, pointwise=True)
def _activation(module: Module, _: Signal) -> list[Part]:
    kind, fields = _ACTIVATIONS[str(module.kind)]
    return [layer(kind, **{key: module.number(*field) for key, field in fields.items()})]


@_converts("PReLU", pointwise=True)
def _prelu(module: Module, _: Signal) -> list[Part]:
    weight = module.tensor("weight")
    return [Part({"type": "prelu", "per_channel": weight.numel() > 1}, {"weight": weight})]


@_converts("Dropout", pointwise=True)
def _dropout(module: Module, _: Signal) -> list[Part]:
    ratio = module.number("p", 0.5)
    # Version 1 leaves training unscaled and scales evaluation down.
    unscale = [] if module.flag("v2") else [layer("scale", factor=1 - ratio)]
    return [layer("dropout", ratio=ratio), *unscale]


@_converts("SoftMax", "LogSoftMax", "SpatialSoftMax", "SpatialLogSoftMax", pointwise=True)
def _softmax(module: Module, signal: Signal) -> list[Part]:
    kind = str(module.kind).removeprefix("Spatial").lower()
    whole_example = module.name in ("cudnn.SoftMax", "cudnn.LogSoftMax")
    if whole_example and module.get("mode") != "CUDNN_SOFTMAX_MODE_CHANNEL" and signal.rank > 2:
        return [layer("flatten"), layer(kind), _reshape_to(signal.dims)]
    return [layer(kind, axis=module.axis(1 if signal.rank % 2 else 2, signal))]


def _reshape_to(dims: Dims) -> Part:
    return layer("flatten") if len(dims) == 1 else layer("reshape", shape=list(dims))


def _as_whole_tensor(module: Module, sizes: list[int], signal: Signal) -> Reshaped:
    """Where `sizes` covers the batch axis too, Torch7 is right for one example at a time."""
    batched = len(sizes) > 1 and sizes[0] in (1, -1)
    return Reshaped([_reshape_to(module.resolved(sizes[batched:], signal))], batched)


@_converts("View")
def _view(module: Module, signal: Signal) -> Reshaped:
    sizes = module.sizes("size")
    beyond = signal.rank - module.integer("numInputDims", signal.rank)
    if beyond > 0 and math.prod(signal.dims[: beyond - signal.batched]) > 1:
        module.fail("it reshapes across the batch, which cannot be imported.")
    if beyond <= 0 and signal.batched and -1 in sizes:
        return _as_whole_tensor(module, sizes, signal)
    return Reshaped([_reshape_to(module.resolved(sizes, signal))], signal.batched or beyond > 0)


@_converts("Reshape")
def _reshape(module: Module, signal: Signal) -> Reshaped:
    sizes = module.sizes("size")
    if signal.batched and module.get("batchMode") is False:
        return _as_whole_tensor(module, sizes, signal)
    batched = signal.batched or module.flag("batchMode", signal.dims[0] == 1)
    return Reshaped([_reshape_to(module.resolved(sizes, signal))], batched)
