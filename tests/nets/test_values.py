"""Each layer against arithmetic written out in NumPy."""

import itertools

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy import special

from tests.nets.specs import as_if_trained, batch_of, build


def run(layers, shape):
    """Input, output and weights."""
    module = as_if_trained(build(layers, shape).module)
    x = batch_of(shape)
    with torch.no_grad():
        y = module(x)
    return x.numpy(), y.numpy(), {k: v.numpy() for k, v in module.state_dict().items()}


def close(found, expected):
    assert found.shape == expected.shape
    assert_allclose(found, expected, atol=2e-6, rtol=1e-5)


def windows(x, kernel, stride, pad, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), (pad[0],) * 2, (pad[1],) * 2], constant_values=fill)
    return sliding_window_view(padded, kernel, (2, 3))[:, :, :: stride[0], :: stride[1]]


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_conv():
    x, y, w = run([{"type": "conv", "nop": 4, "kw": 3, "kh": 2, "dw": 2, "dh": 1}], (3, 5, 7))
    sums = np.einsum("nchwij,ocij->nohw", windows(x, (2, 3), (1, 2), (1, 1)), w["0.weight"])
    close(y, sums + w["0.bias"][:, None, None])


def test_deconv():
    x, y, w = run([{"type": "deconv", "nop": 2, "kw": 3, "dw": 2, "bias": False}], (3, 2, 4))
    canvas = np.zeros((3, 2, 5, 9))
    for i, j in itertools.product(range(2), range(4)):
        stamp = np.einsum("nc,coij->noij", x[:, :, i, j], w["0.weight"])
        canvas[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += stamp
    close(y, canvas[:, :, 1:, 1:])


def test_temporal_conv_and_fc():
    x, y, w = run([{"type": "conv1", "nop": 4, "kw": 3, "dw": 2}, {"type": "fc", "nop": 2}], (8, 5))
    frames = sliding_window_view(x, 3, 1)[:, ::2]
    hidden = np.einsum("ntck,ock->nto", frames, w["0.weight"]) + w["0.bias"]
    close(y, hidden @ w["1.weight"].T + w["1.bias"])


@pytest.mark.parametrize(("kind", "shape"), [("bn", (4,)), ("spatialbn", (4, 2, 3))])
def test_batch_norm(kind, shape):
    x, y, w = run([{"type": kind}], shape)
    scaled = (np.moveaxis(x, 1, -1) - w["0.running_mean"]) / np.sqrt(w["0.running_var"] + 1e-5)
    close(np.moveaxis(y, 1, -1), scaled * w["0.weight"] + w["0.bias"])


def test_residual_projects_where_shapes_differ():
    x, y, w = run([{"type": "residual", "layers": [{"type": "maxp", "kw": 2}]}], (2, 4, 4))
    shortcut = np.einsum("nchw,oc->nohw", x[:, :, ::2, ::2], w["0.shortcut.weight"][:, :, 0, 0])
    close(y, windows(x, (2, 2), (2, 2), (0, 0)).max((4, 5)) + shortcut)


def test_repeat_gives_each_copy_its_own_weights():
    x, y, w = run([{"type": "repeat", "times": 2, "layers": [{"type": "fc", "nop": 3}]}], (5,))
    for copy in ("0.0.0", "0.1.0"):
        x = x @ w[f"{copy}.weight"].T + w[f"{copy}.bias"]
    close(y, x)


TANH, SAME = {"type": "tanh"}, {"type": "identity"}
ON_IMAGES = [
    ({"type": "relu"}, lambda x: np.maximum(x, 0)),
    ({"type": "relu6"}, lambda x: np.clip(x, 0, 6)),
    ({"type": "leakyrelu", "slope": 0.2}, lambda x: np.maximum(x, 0.2 * x)),
    ({"type": "prelu", "per_channel": True}, lambda x: np.maximum(x, 0.25 * x)),
    ({"type": "elu"}, lambda x: np.where(x > 0, x, np.expm1(x))),
    ({"type": "gelu"}, lambda x: x * special.ndtr(x)),
    ({"type": "silu"}, lambda x: x * special.expit(x)),
    ({"type": "mish"}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ({"type": "sigmoid"}, special.expit),
    ({"type": "softplus"}, lambda x: np.logaddexp(0, x)),
    ({"type": "hardswish"}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ({"type": "dropout"}, lambda x: x),
    ({"type": "logsoftmax"}, lambda x: special.log_softmax(x, 1)),
    ({"type": "softmax", "dim": 3}, lambda x: special.softmax(x, 2)),
    ({"type": "layernorm"}, lambda x: standardised(x, (1, 2, 3))),
    (
        {"type": "groupnorm", "groups": 2},
        lambda x: standardised(x.reshape(3, 2, -1), 2).reshape(x.shape),
    ),
    (
        {"type": "maxp", "kw": 3, "dw": 2, "pw": 1},
        lambda x: windows(x, (3, 3), (2, 2), (1, 1), -np.inf).max((4, 5)),
    ),
    (
        {"type": "avgp", "kw": 3, "dw": 2, "pw": 1, "count_padding": False},
        lambda x: np.nanmean(windows(x, (3, 3), (2, 2), (1, 1), np.nan), (4, 5)),
    ),
    ({"type": "global_avgp"}, lambda x: x.mean((2, 3))),
    ({"type": "global_maxp"}, lambda x: x.max((2, 3))),
    ({"type": "usample", "wo": 5 * 41}, lambda x: x.repeat(41, 2).repeat(41, 3)),
    ({"type": "pixelnorm"}, lambda x: 2 * x / np.linalg.norm(x, axis=1, keepdims=True)),
    (
        {"type": "pad", "left": 2, "bottom": 1, "mode": "reflect"},
        lambda x: np.pad(x, [(0, 0), (0, 0), (0, 1), (2, 0)], "reflect"),
    ),
    (
        {"type": "minibatch_stddev", "group": 4},  # A batch of three is one group.
        lambda x: np.concatenate([x, np.full((3, 1, 5, 5), x.std(0).mean())], 1),
    ),
    ({"type": "reshape", "dir": "4-2"}, lambda x: x.reshape(3, -1)),
    ({"type": "residual", "layers": [TANH]}, lambda x: x + np.tanh(x)),
    ([{"type": "branch", "layers": [TANH, SAME]}, {"type": "addtable"}], lambda x: x + np.tanh(x)),
    (
        [
            {"type": "recursive-split", "dim": 2, "spec": [1, [2, 1]]},
            {"type": "parallel", "layers": [TANH, {"type": "join", "axis": 1}]},
            {"type": "join", "dim": 2},
        ],
        lambda x: np.concatenate([np.tanh(x[:, :1]), x[:, 1:]], 1),
    ),
]


@pytest.mark.parametrize(("layer", "reference"), ON_IMAGES)
def test_layers_without_weights(layer, reference):
    x, y, _ = run([layer], (4, 5, 5))
    close(y, reference(x))


def test_temporal_pooling_then_flattening_is_time_major():
    x, y, _ = run([{"type": "maxp1", "kw": 3, "dw": 2}, {"type": "reshape", "dir": "3-2"}], (8, 5))
    close(y, sliding_window_view(x, 3, 1)[:, ::2].max(3).reshape(3, -1))


def test_thres_is_neither_relu_nor_clamp():
    y = build([{"type": "thres"}], (3,)).module(torch.tensor([[-1, 0, 1e-8]]))
    assert torch.equal(y, torch.tensor([[1e-6, 1e-6, 1e-8]]))


def test_dropout_drops_half_and_rescales_in_training():
    torch.manual_seed(0)
    y = build([{"type": "dropout"}], (4000,)).module(torch.ones(1, 4000))
    assert set(y.unique().tolist()) == {0, 2}
    assert y.mean() == pytest.approx(1, abs=0.1)
