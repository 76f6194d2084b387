import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.surgery.agreement import tensors_in
from tests.nets.specs import batch_of

LOCAL = ("launcher=local", "resources.cpus=1")
NORMED = (
    "model.layers=[{type:conv,nop:4,kw:3,bias:false},{type:spatialbn},{type:relu},"
    "{type:spatialbn},{type:flatten},[{type:fc,nop:auto},{type:softmax}]]"
)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def run(cli):
    return cli.ok("+exp=digits", NORMED, "train.epochs=1", *LOCAL)


def test_a_folded_and_frozen_run_evaluates_the_same_and_fine_tunes(cli, run):
    before = contents(run["dir"])
    fold, freeze, _ = cli.ok("export", "last", "--output", "out", "--fold-bn", "--freeze-bn")[
        "steps"
    ]
    assert (fold["changed"], freeze["changed"]) == (["model.layers.1"], ["model.layers.3"])
    assert "follows relu" in fold["kept"]["model.layers.3"]
    assert contents(run["dir"]) == before
    metrics = cli.ok("eval", "out", *LOCAL)["metrics"]
    for name in ("test_loss", "test_err1"):
        assert metrics[name] == pytest.approx(run["metrics"][name], abs=1e-4)

    tuned = cli.ok("reload=out", *LOCAL)["checkpoints"]["last"]
    old, new = (load_file(Path(folder, "model.safetensors")) for folder in ("out", tuned))
    assert [name for name in sorted(old) if old[name].equal(new[name])] == ["2.scale", "2.shift"]


def test_reordered_classes_are_matched_by_name_in_evaluation(cli, run):
    Path("new.lst").write_text("\n".join("3145926870"))
    cli.ok("export", "last", "--output", "out", "--classes", "new.lst")
    metrics = cli.ok("eval", "out", *LOCAL)["metrics"]
    assert metrics["test_loss"] == pytest.approx(run["metrics"]["test_loss"], abs=1e-5)


def test_merged_classes_predict_the_sum_of_their_chances(cli, run):
    Path("new.lst").write_text("odd\n0\n")
    Path("map.csv").write_text("1,odd\n3,odd\n")
    cli.ok("export", "last", "--output", "out", "--classes", "new.lst", "--class-map", "map.csv")
    np.save("x.npy", np.random.default_rng(0).uniform(0, 16, (4, 1, 8, 8)))
    for model in ("last", "out"):
        cli.ok("predict", model, "--input", "x.npy", "--output", f"{model}.npy")
    chances = np.load("last.npy")
    merged = np.stack([chances[:, 1] + chances[:, 3], chances[:, 0]], 1)
    np.testing.assert_allclose(np.load("out.npy"), merged / merged.sum(1, keepdims=True), atol=1e-5)


CONV, NORM = {"type": "conv", "nop": 4, "kw": 3}, {"type": "spatialbn"}
VISION = [
    {"type": "residual", "layers": [CONV, NORM, {"type": "thres"}, NORM]},
    {"type": "maxp", "kw": 2, "ceil": True},
    {"type": "usample", "factor": 3},
    {"type": "pixelnorm"},
    {"type": "pad", "left": 1, "top": -1},
    {"type": "reshape", "dir": "4-2"},
    {"type": "fc", "nop": "auto"},
    {"type": "regroup", "groups": [[4, 0], [2]]},
]
TWO_INPUTS = [
    {"type": "parallel", "layers": [{"type": "conv1", "nop": 2, "kw": 2}, {"type": "relu"}]},
    {"type": "join", "dim": 2},
    {"type": "recursive-split", "dim": 3, "spec": [1, 1]},
]
STEP = [{"type": "join", "dim": 2}, {"type": "fc", "nop": 3}, {"type": "bn"}]
TEXT = [
    {"type": "embedding", "nop": 4},
    {"type": "transformer", "heads": 1},
    {"type": "lstm", "nop": 2},
    {
        "type": "recurrent",
        "states": {"h": 3},
        "step": [{"from": ["x", "h"], "to": "h", "layers": STEP}],
    },
]
MODELS = {
    "vision": (VISION, (2, 5, 4)),
    "lists": (TWO_INPUTS, [(4, 3), (1, 2)]),
    "text": (TEXT, (2,)),
}


def inputs(name, count):
    return torch.randint(5, (count, 2)) if name == "text" else batch_of(MODELS[name][1], count)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runs_in_onnx_runtime_at_any_batch_size(cli, stored, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    layers, shape = MODELS[name]
    module = stored(layers, shape)
    done = cli("export", "source", "--output", "m.onnx", "--fold-bn", "--freeze-bn")
    assert (done.status, done.err) == (0, "")
    session = onnxruntime.InferenceSession("m.onnx")
    assert {port.shape[0] for port in session.get_inputs()} == {"batch"}
    assert "input_shape" in json.loads(
        session.get_modelmeta().custom_metadata_map["orchestrator.json"]
    )
    for count in (1, 11):
        x = inputs(name, count)
        feed = {p.name: t.numpy() for p, t in zip(session.get_inputs(), tensors_in(x), strict=True)}
        found = [torch.from_numpy(y) for y in session.run(None, feed)]
        torch.testing.assert_close(found, list(tensors_in(module(x))), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["vision", "lists"])
def test_pt2_runs_at_any_batch_size(cli, stored, name):
    layers, shape = MODELS[name]
    module = stored(layers, shape)
    cli.ok("export", "source", "--output", "new/m.pt2", "--format", "pt2")
    program = torch.export.load("new/m.pt2").module()
    for count in (1, 11):
        x = inputs(name, count)
        torch.testing.assert_close(program(x), module(x))


def test_a_checkpoint_keeps_the_norms_that_its_spec_cannot_drop(cli, stored):
    stored(*MODELS["text"])
    (step,) = cli.ok("export", "source", "--output", "out", "--fold-bn")["steps"]
    ((path, reason),) = step["kept"].items()
    assert path.startswith("model.layers.3 (") and "left alone" in reason
    assert cli.ok("diff", "source", "out")["same_weights"]


def test_a_click_model_folds_but_stays_a_checkpoint(cli, stored):
    def learn(module):
        module[0].rows.table.find_or_create(np.array([7, 2**63 + 1], np.uint64))

    tower = [{"type": "slot_embedding", "nop": 2}, {"type": "fc", "nop": 3}, {"type": "bn"}]
    stored(tower, [(3,), (1,)], edit=learn)
    assert cli.ok("export", "source", "--output", "out", "--fold-bn")["steps"][0]["changed"]
    assert len(load_file("out/model.safetensors")["0.rows.ids"]) == 2
    assert "sparse tables" in cli.refused("export", "source", "--output", "m.pt2")


def test_nothing_is_written_past_the_tolerance(cli, stored):
    stored([CONV, NORM], (2, 5, 4))
    done = cli("export", "source", "--output", "out", "--fold-bn", "--tolerance", 0)
    assert done.status == 1 and "Folding changed the outputs by up to" in done.err
    assert os.listdir() == ["source"]


def test_refusals(cli, stored):
    stored([{"type": "minibatch_stddev"}], (2, 4, 4))
    Path("taken/notes").mkdir(parents=True)
    Path("a.lst").write_text("cat\n")
    before = contents(".")
    for words, message in [
        ("source", "exists already"),
        ("taken", "exists already"),
        ("source/inside", "lies in the source"),
        ("source/manifest.json --format pt2", "lies in the source"),
        ("taken --format pt2", "is a folder"),
        ("a.lst/out", "not a folder"),
        ("out --classes a.lst", "named classes"),
        ("out --class-map a.lst", "--classes"),
        ("out --tolerance nan", "--tolerance"),
        ("m.pt2", "minibatch_stddev"),
    ]:
        assert message in cli.refused("export", "source", "--output", *words.split())
    assert contents(".") == before
