"""Random network specs, and the means to run them."""

from contextlib import suppress

import torch
from hypothesis import strategies as st
from torch import nn

from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig

small, flag = st.integers(1, 3), st.booleans()
width = st.sampled_from([2, 3, 4, 6])


def build(layers, shape, auto_size=None):
    torch.manual_seed(0)
    return ModelConfig.parse({"layers": layers}, "model").build(shape, auto_size)


def batch_of(shape, count=3):
    if isinstance(shape, list):
        return [batch_of(part, count) for part in shape]
    return torch.randn(count, *shape)


def shape_of(value):
    return list(map(shape_of, value)) if isinstance(value, list) else tuple(value.shape[1:])


def as_if_trained(module, seed=0):
    """Batch norms get statistics and scales of both signs, where a new one does nothing."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for norm in module.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.track_running_stats:
                norm.running_mean.normal_()
                norm.running_var.uniform_(0.5, 2)
                for parameter in norm.parameters():
                    parameter.normal_()
    return module.eval()


def _layer(kind, needed=None, **optional):
    kinds = st.sampled_from(kind.split())
    return st.fixed_dictionaries({"type": kinds, **(needed or {})}, optional=optional)


_WINDOW = {"kh": small, "dw": small, "dh": small, "pw": st.integers(0, 2), "ph": st.integers(0, 1)}
_CONV = {**_WINDOW, "groups": st.integers(1, 2), "dilation": st.integers(1, 2), "bias": flag}
_ANY = [_layer("relu thres tanh gelu leakyrelu elu prelu dropout logsoftmax identity layernorm")]
_BY_RANK = {
    1: [
        _layer("fc", {"nop": width}, bias=flag),
        _layer("reshape", {"wo": small}, ho=small),
    ],
    2: [
        _layer("conv1", {"nop": width, "kw": small}, dw=small, bias=flag),
        _layer("maxp1", {"kw": small}, dw=small),
        _layer("fc", {"nop": width}),
        st.just({"type": "reshape", "dir": "3-2"}),
    ],
    3: [
        _layer("conv", {"nop": width, "kw": small}, **_CONV),
        _layer("deconv", {"nop": width, "kw": small}, adjw=st.integers(0, 1), **_CONV),
        _layer("maxp avgp", {"kw": small}, ceil=flag, **_WINDOW),
        _layer("usample", {"wo": st.sampled_from([4, 6, 8, 12])}),
        _layer("groupnorm", {"groups": st.integers(1, 2)}),
        _layer("global_avgp global_maxp flatten"),
    ],
}
_NORMS = {1: _layer("bn", affine=flag), 3: _layer("spatialbn", affine=flag)}


def _nested(draw, shape, depth):
    def chain(part=shape):
        return draw(chains(part, depth - 1))

    kind = draw(st.sampled_from(["list", "seq", "residual", "repeat", "add", "join", "split"]))
    join = {"type": "join", "dim": 2}
    if kind == "list":
        return chain()
    if kind == "add":
        return [{"type": "branch", "layers": [chain()] * 2}, {"type": "addtable"}]
    if kind == "join":
        return [{"type": "branch", "layers": [chain(), chain()]}, join]
    if kind == "split" and shape[0] > 1:
        lengths = [1, shape[0] - 1]
        flat = [[*chain((length, *shape[1:])), {"type": "flatten"}] for length in lengths]
        split = {"type": "recursive-split", "dim": 2, "spec": lengths}
        return [split, {"type": "parallel", "layers": flat}, join]
    extra = {"times": 2} if kind == "repeat" else {}
    return {"type": "seq" if kind == "split" else kind, "layers": chain(), **extra}


@st.composite
def chains(draw, shape, depth=2):
    """Layers that fit an input of this shape, with many batch norms among them."""
    layers = []
    for _ in range(draw(st.integers(1, 2 + depth))):
        if depth and draw(st.integers(0, 2)) == 0:
            drawn = [_nested(draw, shape, depth)]
        else:
            drawn = [draw(st.one_of(_BY_RANK[len(shape)] + _ANY))]
        if len(shape) in _NORMS:
            drawn += draw(st.lists(_NORMS[len(shape)], max_size=2))
        for layer in drawn:
            with suppress(BadInput), torch.device("meta"):
                output = build([layer], shape).output_shape
                if max(output) <= 200:
                    layers, shape = [*layers, layer], output
    return layers or [{"type": "identity"}]


@st.composite
def specs(draw):
    """Layers and their input shape."""
    shape = draw(st.sampled_from([(2, 6, 6), (4, 4, 4), (3, 7, 5), (6,), (7, 3)]))
    return draw(chains(shape)), shape
