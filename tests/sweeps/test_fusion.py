import pytest
import torch
from safetensors.torch import load_file

from tests.support import QUICK, assert_same_run, history, weights

SWEEP = ("-m", *QUICK, "data.limit=70", "train.batch_size=16", "train.epochs=2")
DENSE = (
    "model.layers=[{type:flatten},{type:fc,nop:16,bias:false},{type:bn},{type:tanh},{type:dropout},"
    "{type:residual,layers:[{type:fc,nop:8},{type:gelu}]},{type:fc,nop:auto},{type:logsoftmax}]"
)
CONVOLUTIONAL = (
    "model.layers=[{type:conv,nop:4,kw:3,bias:false},{type:spatialbn},{type:relu},{type:dropout},"
    "{type:maxp,kw:2},{type:conv,nop:6,kw:3},{type:elu},{type:avgp,kw:2},{type:flatten},"
    "{type:dropout,ratio:0.1},{type:fc,nop:auto}]"
)
SGD = ("optim.momentum=0,0.9", "optim.nesterov=false,true", "optim.weight_decay=0.01")
ADAMW = ("optim=adamw", "optim.momentum=0.5,0.9", "optim.lr=0.01,0.001")
EXTRAS = ("schedule=cosine", "train.clip_norm=1", "task.label_smoothing=0.1", "data.augment.crop=1")

pytestmark = pytest.mark.usefixtures("without_charts")


def fused_sweep(cli, *words):
    done = cli(*SWEEP, *words, "--json")
    assert done.json["fusion"]["width"] > 1
    assert "one by one" not in done.err
    return done.json


def assert_twins(member, twin):
    assert (member["params"], member["status"]) == (twin["params"], twin["status"])
    for ours, theirs in zip(history(member), history(twin), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    torch.testing.assert_close(weights(member), weights(twin), atol=1e-4, rtol=0)
    states = [load_file(t["checkpoints"]["last"] + "/state.safetensors") for t in (member, twin)]
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


@pytest.mark.parametrize("network", [DENSE, CONVOLUTIONAL], ids=["dense", "convolutional"])
@pytest.mark.parametrize("optim", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_each_member_matches_its_unfused_twin(cli, network, optim):
    words = (network, *optim, *EXTRAS, "sweep.seeds=2")
    fused, alone = fused_sweep(cli, *words), cli.ok(*SWEEP, *words, "sweep.fuse=off")
    for member, twin in zip(fused["trials"], alone["trials"], strict=True):
        assert_twins(member, twin)


@pytest.mark.parametrize("network", [DENSE, CONVOLUTIONAL], ids=["dense", "convolutional"])
def test_members_that_diverge_or_are_pruned_disturb_no_other(cli, network):
    words = (
        network,
        "optim.lr=0.05,1e38,0.0001,0.1,0.02",
        "sweep.scheduler=asha",
        "train.epochs=4",
    )
    fused, alone = fused_sweep(cli, *words), cli.ok(*SWEEP, *words, "sweep.fuse=off")
    assert [trial["status"] for trial in fused["trials"]][:3] == ["finished", "diverged", "stopped"]
    for member, twin in zip(fused["trials"], alone["trials"], strict=True):
        if twin["status"] != "diverged":
            assert_twins(member, twin)


def test_an_error_in_a_stack_fails_its_trials_with_a_traceback(cli, monkeypatch):
    monkeypatch.setattr("orchestrator.engines.fused.engine.top_misses", lambda *_: 1 / 0)
    done = cli(*SWEEP, *ADAMW, "--json")
    assert done.status == 1
    assert [trial["status"] for trial in done.json["trials"]] == ["failed"] * 4
    assert "in train_stacked_epoch" in done.err


def test_a_stack_that_runs_out_of_memory_goes_on_one_by_one(cli, monkeypatch):
    monkeypatch.setattr(
        "orchestrator.engines.fused.engine.top_misses", lambda *_: torch.empty(1 << 58)
    )
    done = cli(*SWEEP, *ADAMW, "--json")
    assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 4
    assert "one by one" in done.err


def test_a_member_is_evaluated_and_resumed_alone(cli):
    member = fused_sweep(cli, *ADAMW)["trials"][1]
    evaluated = cli.ok("eval", member["run"], "resources.cpus=1")
    assert evaluated["metrics"]["val_loss"] == member["metrics"]["val_loss"]
    twin = cli.ok(*SWEEP, *ADAMW, "sweep.fuse=off", "train.epochs=3")["trials"][1]
    assert_twins(cli.ok("resume", member["run"], "train.epochs=3"), twin)


def test_a_member_trains_bit_for_bit_the_same_in_a_stack_of_any_width(cli):
    words = (CONVOLUTIONAL, "optim=adamw", "seed=1,2,3,4,5")
    together, alone = (fused_sweep(cli, *words, f"sweep.max_concurrent={n}") for n in (5, 4))
    assert_same_run(together["trials"][4], alone["trials"][4])


def test_trials_of_different_shapes_get_stacks_of_their_own(cli):
    sweep = fused_sweep(cli, "optim.lr=0.01,0.02,0.03,0.04", "model.layers.1.nop=4,6")
    assert [len(weights(trial)["1.bias"]) for trial in sweep["trials"]] == [4, 6] * 4


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["seed=1,2,3,4", "optim=adamw", "model.layers.2.type=bn"], "bias: false"),
        (["optim.lr=0.1,0.2"], "fewer than 4"),
        (["seed=1,2,3,4", "model.layers.1.nop=4000"], "too large"),
        (["seed=1,2,3,4", "model.layers.2.type=layernorm"], "model.layers.2"),
        (["seed=1,2,3,4", "train.precision=bf16"], "train.precision"),
    ],
)
def test_auto_records_why_it_did_not_fuse(cli, words, reason):
    fusion = cli.ok(*SWEEP, *words, "train.epochs=1")["fusion"]
    assert fusion["width"] == 1
    assert reason in fusion["reason"]
