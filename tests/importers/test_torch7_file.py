import random
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestrator.errors import BadInput
from orchestrator.importers import torch7
from orchestrator.importers.imported import Source
from orchestrator.importers.torch7_file import read_torch7
from tests.importers import torch7_writer as t7
from tests.importers.torch7_writer import Function, Object, Storage, View, dumps, nn
from tests.nets.specs import build

MODES = [{}, {"text": True}, {"long": "i"}, {"cuda": True}]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_values_come_back(mode):
    storage = Storage(np.arange(12, dtype=np.float32))
    value = {
        "plain": [1.5, True, False, "two\nlines é", ""],
        "views": [View(storage, (2, 3), (1, 4), 1), View(storage, (), ())],
        "code": Function(),
        "oldest": Object("nn.Tanh", {"size": t7.sizes(3, -1)}, version=None),
    }
    value["itself"] = value
    table = read_torch7(dumps(value, **mode), "file")
    assert table["plain"].sequence() == value["plain"]
    assert [v.array().tolist() for v in table["views"].sequence()] == [[[1, 5, 9], [2, 6, 10]], []]
    assert table["code"] is None and table["itself"] is table
    assert table["oldest"].fields["size"].values.tolist() == [3, -1]


def test_a_text_file_survives_windows_line_ends():
    content = dumps(["a\nb", t7.random(2, 2)], text=True).replace(b"\n", b"\r\n")
    text, tensor = read_torch7(content, "file").sequence()
    assert (text, tensor.sizes) == ("a\nb", (2, 2))


def test_files_that_torch7_wrote(outside_data):
    values = {p.stem: read_torch7(p.read_bytes(), p) for p in outside_data.glob("torch7/values/*")}
    assert values["doubletensor"].array().tolist() == [[1, 2, 3], [4, 5, 6.9]]
    assert values["list_table"].sequence() == ["hello", "world", "third item", 123]
    cycle = values["recursive_kv_table"]
    assert cycle[cycle] is cycle
    assert values["gmodule_with_linear_identity"].name == "nn.gModule"


def small_network():
    norm = {key: np.abs(t7.random(2)) for key in ("weight", "bias", "running_mean", "running_std")}
    return nn(
        "Sequential",
        t7.conv("SpatialConvolution", t7.random(2, 1, 3, 3), (1, 2), padW=1, padH=1, dW=1),
        nn("SpatialBatchNormalization", **norm, eps=1e-5),
        nn("Concat", nn("Identity"), nn("ReLU", inplace=True), dimension=2),
        nn("SpatialZeroPadding", pad_l=1, pad_r=1, pad_t=0, pad_b=2),
        nn("SpatialMaxPooling", kW=3, kH=3, hook=Function()),
        nn("View", size=t7.sizes(-1), numInputDims=3),
        nn("Dropout", p=0.5),
        t7.linear(16, 2),
        nn("LogSoftMax"),
        gradInput=t7.random(1, 1, 4, 4),
    )


@pytest.mark.parametrize("text", [False, True])
def test_every_cut_is_refused(text):
    content = dumps(small_network(), text)
    for length in range(4, len(content) - 1, 13):
        with pytest.raises(BadInput, match="cut or corrupt"):
            read_torch7(content[:length], "file")


def mutated(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 2)):
        at, other = draw.randrange(len(content)), draw.randrange(len(content))
        extreme = draw.choice(
            [b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0\0\0\0", b"-", b"9" * 8, b"nan"]
        )
        patch = draw.choice([draw.randbytes(1), b"%d" % draw.randrange(9), extreme])
        patch = content[other : other + 9] if draw.random() < 0.1 else patch
        content[at : at + (len(patch) if draw.random() < 0.9 else 0)] = patch
    return bytes(content)


def fuzz(contents):
    """How many imported. Anything but a model that loads, or a refusal, fails the test."""
    imported = 0
    for content in contents:
        try:
            (model,) = torch7.IMPORTER.read(Source(Path("file"), content)).models.values()
        except BadInput:
            continue
        with torch.device("meta"):
            module = build(model.layers.spec, model.input_shape).module
        module.load_state_dict(model.layers.weights, assign=True)
        imported += 1
    return imported


@pytest.mark.parametrize("text", [False, True])
def test_mutated_bytes_import_or_are_refused(text):
    content, draw = dumps(small_network(), text), random.Random(7)
    assert 20 < fuzz(mutated(content, draw) for _ in range(500)) < 480


def test_fields_of_any_type_import_or_are_refused():
    odd = [None, True, "x", -1, 0, 1.5, 2**30, np.nan, [[]], t7.sizes(), t7.sizes(-1, -1)]
    odd += [t7.random(1), View(t7.sizes(1), (2**40, 2**40), (0, 0)), nn("Tanh")]
    draw, root = random.Random(7), small_network()

    def variants():
        for module in [root, *root.fields["modules"]]:
            for key, original in list(module.fields.items()):
                for module.fields[key] in draw.sample(odd, 8):
                    yield dumps(root)
                module.fields[key] = original

    assert fuzz(variants()) > 20
