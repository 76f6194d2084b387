import pytest
import torch

from tests.fusion import (
    ADAMW,
    CONVOLUTIONAL,
    DENSE,
    EXTRAS,
    SGD,
    SWEEP,
    WORK,
    assert_all_twins,
    assert_twins,
    fused_sweep,
    own_model,
)
from tests.support import assert_same_run, weights

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.mark.parametrize("network", [DENSE, CONVOLUTIONAL], ids=["dense", "convolutional"])
@pytest.mark.parametrize("optim", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_each_member_matches_its_unfused_twin(cli, network, optim):
    assert_all_twins(cli, network, *optim, *EXTRAS, "sweep.seeds=2")


@pytest.mark.parametrize("work", WORK)
def test_tables_regression_and_own_modules_match_their_twins(cli, work):
    assert_all_twins(cli, *WORK[work](), "optim.lr=0.003,0.01", "sweep.seeds=2")


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("counts", "not in its state dict"),
        ("draws", "not in its state dict"),
        ("noisy", "cannot batch"),
        ("branches", "cannot batch"),
        ("projects", "something else"),
        ("wide", "too large"),
    ],
)
def test_a_module_that_would_train_otherwise_in_a_stack_trains_alone(cli, quirk, reason):
    sweep = cli.ok(*SWEEP, *own_model(quirk), "seed=1,2,3,4", "train.epochs=1")
    assert sweep["fusion"]["width"] == 1
    assert reason in sweep["fusion"]["reason"]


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
    monkeypatch.setattr("orchestrator.training.stacking.trainer._joined", lambda *_: 1 / 0)
    done = cli(*SWEEP, *ADAMW, "--json")
    assert done.status == 1
    assert [trial["status"] for trial in done.json["trials"]] == ["failed"] * 4
    assert "in train_members" in done.err


def test_a_stack_that_runs_out_of_memory_goes_on_one_by_one(cli, monkeypatch):
    monkeypatch.setattr(
        "orchestrator.training.stacking.trainer._joined", lambda *_: torch.empty(1 << 58)
    )
    done = cli(*SWEEP, *ADAMW, "--json")
    assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 4
    assert "one by one" in done.err


def test_a_member_is_evaluated_and_resumed_alone(cli):
    sweep = fused_sweep(cli, *ADAMW)
    # Of a grid, only the winner can be extended on its own.
    number = [trial["run"] for trial in sweep["trials"]].index(sweep["best"])
    member = sweep["trials"][number]
    evaluated = cli.ok("eval", member["run"], "resources.cpus=1")
    assert evaluated["metrics"]["val_loss"] == member["metrics"]["val_loss"]
    twin = cli.ok(*SWEEP, *ADAMW, "sweep.fuse=off", "train.epochs=3")["trials"][number]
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
        (["seed=1,2,3,4", "train.precision=bf16"], "train.precision"),
    ],
)
def test_auto_records_why_it_did_not_fuse(cli, words, reason):
    fusion = cli.ok(*SWEEP, *words, "train.epochs=1")["fusion"]
    assert fusion["width"] == 1
    assert reason in fusion["reason"]
