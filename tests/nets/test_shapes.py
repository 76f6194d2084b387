import copy
import itertools

import pytest
import torch
from hypothesis import given

from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig
from orchestrator.trees import ABSENT, lookup
from tests.nets.specs import batch_of, build, shape_of, specs

RELU, FLAT = {"type": "relu"}, {"type": "flatten"}


@given(specs())
def test_inferred_shapes_are_the_real_ones_even_for_a_batch_of_one(spec):
    layers, shape = spec
    network = build(layers, shape)
    tops = [row.output_shape for row in network.rows if row.depth == 0]
    for count in (1, 3):
        value = batch_of(shape, count)
        for module, inferred in zip(network.module.eval(), tops, strict=True):
            value = module(value)
            assert value.shape == (count, *inferred)


@given(specs())
def test_building_never_changes_the_spec(spec):
    layers, shape = spec
    original = copy.deepcopy(layers)
    config = ModelConfig.parse({"layers": layers})
    assert config.build(shape).rows == config.build(shape).rows
    assert layers == original == config.to_tree()["layers"]


@pytest.mark.parametrize("kind", ["maxp", "avgp"])
def test_pooling_is_refused_exactly_where_pytorch_refuses_it(kind):
    pool = torch.max_pool2d if kind == "maxp" else torch.nn.functional.avg_pool2d
    for side, k, d, p, ceil in itertools.product(
        (1, 2, 5, 6), (1, 2, 3), (1, 2, 4), (0, 1), (0, 1)
    ):
        try:
            real = shape_of(pool(torch.zeros(1, 1, side, side), k, d, p, ceil_mode=bool(ceil)))
        except RuntimeError:
            real = None
        try:
            layer = {"type": kind, "kw": k, "dw": d, "pw": p, "ceil": bool(ceil)}
            inferred = build([layer], (1, side, side)).output_shape
        except BadInput:
            inferred = None
        assert inferred == real, (side, layer)


@pytest.mark.parametrize(
    ("layer", "shape", "output"),
    [
        ({"type": "conv", "nop": 4, "kw": 5, "kh": 2, "dw": 2}, (3, 9, 8), (4, 5, 4)),
        ({"type": "conv", "nop": 4, "kw": 3, "pw": 0}, (3, 8, 8), (4, 8, 6)),
        ({"type": "conv", "nop": 4, "kw": 3, "dilation": 2}, (3, 8, 8), (4, 8, 8)),
        ({"type": "maxp", "kw": 3, "dw": 2, "pw": 1}, (3, 8, 8), (3, 4, 4)),
        *[({"type": "deconv", "nop": 1, "kw": k, "dw": 3}, (3, 4, 5), (1, 12, 15)) for k in (1, 4)],
        ({"type": "conv1", "nop": 4, "kw": 3, "dw": 2}, (9, 5), (4, 4)),
        ({"type": "reshape", "wo": 3, "ho": 2}, (24,), (4, 2, 3)),
        ({"type": "fc", "nop": "auto"}, (9, 5), (9, 7)),
        ({"type": "recursive-split", "axis": 1, "spec": [1, [2, 3]]}, (6,), [(1,), [(2,), (3,)]]),
        ({"type": "join", "dim": -1}, [(2, 3), (2, 4)], (2, 7)),
    ],
)
def test_defaults(layer, shape, output):
    network = build([layer], shape, auto_size=7)
    assert network.output_shape == output == shape_of(network.module(batch_of(shape)))


def test_the_darkforest_policy_network():
    def block(kw, nop):
        return [{"type": "conv", "kw": kw, "nop": nop}, RELU, {"type": "spatialbn"}]

    body = {"type": "repeat", "times": 10, "layers": block(3, 384)}
    with torch.device("meta"):
        network = build([block(5, 92), body, {"type": "conv", "kw": 3, "nop": 3}], (25, 19, 19))
    assert (network.output_shape, network.parameters) == ((3, 19, 19), 12_341_555)


CONV = {"type": "conv", "nop": 4, "kw": 3}
TWO = {"type": "branch", "layers": [CONV, RELU]}


@pytest.mark.parametrize(
    ("layers", "path", "words"),
    [
        ([{**CONV, "nip": 5}], "0.nip", ["3x8x8", "needs 3"]),
        ([CONV, {"type": "spatialbn", "wi": 7}], "1.wi", ["4x8x8", "needs 8"]),
        ([[RELU, {"type": "fc", "nop": 2}]], "0.1", ["Nx3x8x8", "N,F", "reshape"]),
        ([{"type": "seq", "layers": [{**CONV, "groups": 2}]}], "0.layers.0.groups", ["3x8x8"]),
        ([{"type": "maxp", "kw": 9, "dw": 1}], "0.kw", ["9x9", "3x8x8"]),
        ([{"type": "bn"}], "0.type", ["spatialbn"]),
        ([{"type": "usample", "wo": 12}], "0.wo", ["multiple"]),
        ([FLAT, {"type": "reshape", "wo": 5}], "1.wo", ["5x5", "192"]),
        ([FLAT, {"type": "fc", "nop": "auto"}], "1.nop", ["auto"]),
        ([TWO, {"type": "join", "dim": 1}], "1.dim", ["batch", "dim: 2 or axis: 1"]),
        ([TWO, {"type": "join", "dim": 3}], "1", ["[4x8x8, 3x8x8]"]),
        ([TWO, {"type": "addtable"}], "1", ["[4x8x8, 3x8x8]"]),
        ([TWO, RELU], "1", ["join"]),
        ([{"type": "parallel", "layers": [RELU]}], "0", ["branch"]),
        ([{"type": "recursive-split", "axis": 0, "spec": [1]}], "0.axis", ["batch"]),
        ([{"type": "recursive-split", "dim": 2, "spec": [1, [1]]}], "0.spec", ["2", "3x8x8"]),
        ([{"type": "residual", "layers": [CONV], "shortcut": RELU}], "0.shortcut", ["4x8x8"]),
        ([{"type": "residual", "layers": [FLAT]}], "0", ["3x8x8", "192"]),
        ([RELU, [{**CONV, "kw": 0}]], "1.0.kw", ["found 0"]),
        ([{**CONV, "nopp": 3}], "0.nopp", ["Did you mean model.layers.0.nop?"]),
        ([{"type": "cnov"}], "0", ["Did you mean 'conv'?"]),
        ([{"type": "reshape", "dir": "4-2", "ho": 2}], "0", ["wo"]),
    ],
)
def test_an_error_names_a_path_that_works_as_an_override(layers, path, words):
    with pytest.raises(BadInput) as refusal:
        build(layers, (3, 8, 8))
    named, _, message = str(refusal.value).partition(": ")
    assert named == f"model.layers.{path}"
    assert lookup(layers, path) is not ABSENT
    assert all(word in message for word in words), message
