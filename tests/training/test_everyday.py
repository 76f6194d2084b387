import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import NOISY, QUICK, assert_same_run, history, weights

ONE_STEP = (*QUICK, "train.epochs=1", "train.batch_size=200")


def steps(run):
    lines = map(json.loads, Path(run["dir"], "steps.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "time"} for line in lines]


def test_a_new_head_on_a_frozen_body(cli, without_charts):
    source = cli.ok(*NOISY, "launcher=local", "train.epochs=1")
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(60, 1, 8, 8)), y=np.arange(60) % 12)
    words = (f"reload={source['run']}", "data=arrays", "data.path=a.npz", "resources.cpus=1")
    done = cli(*words, "train.freeze=[0,model.layers.1]", "--json")
    assert "Loaded: 0.weight, 0.bias, 1.weight" in done.err
    assert "Not loaded: 6.weight (10x64 saved, 12x64 here), 6.bias" in done.err
    before, after = weights(source), weights(done.json)
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "6.bias",
        "6.weight",
    ]
    sweep = cli("-m", *words, "seed=1,2,3,4", "--json")
    assert {trial["status"] for trial in sweep.json["trials"]} == {"finished"}
    assert "Not loaded" in sweep.err
    assert "one by one" not in sweep.err


def test_reinit_starts_a_layer_afresh_once(cli):
    fresh, trained = cli.ok(*QUICK, "optim.lr=0"), cli.ok(*QUICK)
    run = cli.ok("reload=last", "train.reinit=3", "optim.lr=0", "resources.cpus=1")
    assert torch.equal(weights(run)["3.weight"], weights(fresh)["3.weight"])
    assert torch.equal(weights(run)["1.weight"], weights(trained, "best")["1.weight"])
    assert cli.ok("reload=last", "--cfg", "job")["train"]["reinit"] == []
    assert "do not fit" in cli.refused("reload=last", "model.layers.1.nop=5")
    assert "do not fit" in cli.refused("eval", "last", "model.layers.2.type=bn")


def test_groups_set_rates_and_decay_setting_by_setting(cli):
    start = weights(cli.ok(*ONE_STEP, "optim.lr=0"))
    plain = weights(cli.ok(*ONE_STEP, "optim.lr=1"))
    groups = (
        "optim.groups=[{match:'*.bias',weight_decay:0},{match:1,lr_scale:0.1},{match:'*',lr:2}]"
    )
    grouped = weights(cli.ok(*ONE_STEP, "optim.lr=1", "optim.weight_decay=0.5", groups))
    settings = {"1.weight": (0.1, 0.5), "1.bias": (0.1, 0), "3.weight": (2, 0.5), "3.bias": (2, 0)}
    for name, (rate, decay) in settings.items():
        gradient = start[name] - plain[name] + decay * start[name]
        torch.testing.assert_close(grouped[name], start[name] - rate * gradient)


def test_accumulating_equals_one_larger_batch_also_when_the_last_is_short(cli):
    words = (*QUICK, "schedule=cosine", "train.clip_norm=1", "train.log_every=1")
    large = cli.ok(*words, "train.batch_size=72")
    summed = cli.ok(*words, "train.batch_size=24", "train.accumulate=3")
    torch.testing.assert_close(weights(summed), weights(large))
    for ours, theirs in zip(steps(summed), steps(large), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_average_is_what_is_saved_and_does_not_change_training(cli):
    start, moved = (weights(cli.ok(*ONE_STEP, f"optim.lr={lr}")) for lr in (0, 1))
    run = cli.ok(*ONE_STEP, "optim.lr=1", "train.ema=0.1")
    torch.testing.assert_close(weights(run), {n: 0.1 * start[n] + 0.9 * moved[n] for n in start})
    assert (
        cli.ok("eval", "last", "resources.cpus=1")["metrics"]["val_loss"]
        == run["metrics"]["val_loss"]
    )
    plain, averaged = cli.ok(*QUICK), cli.ok(*QUICK, "train.ema=0.9")
    state = load_file(Path(averaged["checkpoints"]["last"], "state.safetensors"))
    assert all(torch.equal(state[f"unaveraged/{n}"], w) for n, w in weights(plain).items())


def test_step_metrics_are_the_loss_and_the_gradient_and_change_nothing(cli):
    start = weights(cli.ok(*ONE_STEP, "optim.lr=0"))
    run = cli.ok(*ONE_STEP, "optim.lr=1", "train.log_every=1")
    norm = torch.cat([(weights(run)[name] - start[name]).flatten() for name in start]).norm()
    expected = {"step_loss": history(run)[0]["train_loss"], "step_grad_norm": norm.item()}
    assert steps(run) == [pytest.approx({"epoch": 1, "step": 1, **expected}, rel=1e-5)]
    noisy = (*NOISY, "launcher=local", "data.limit=200", "train.epochs=2")
    assert_same_run(cli.ok(*noisy), cli.ok(*noisy, "train.log_every=3"))


def test_everything_at_once_resumes_exactly(cli):
    words = (*NOISY, "launcher=local", "data.limit=300", "train.epochs=3", "optim=adamw")
    words += ("train.freeze=0.bias", "train.accumulate=2", "train.ema=0.9", "train.log_every=2")
    words += ("optim.groups=[{match:1,weight_decay:0,lr:0.01}]",)
    whole, cut = cli.ok(*words), cli.ok(*words)
    Path(cut["dir"], "outcome.json").unlink()
    Path(cut["checkpoints"]["last"], "model.safetensors").write_bytes(b"")
    resumed = cli.ok("resume", cut["run"])
    assert_same_run(whole, resumed)
    assert steps(resumed) == steps(whole)
    assert [line["step"] for line in steps(whole)] == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["train.freeze=[body]"], "There are: 1.weight"),
        (["train.freeze=[1,3]"], "nothing to train"),
        (["-m", "train.freeze=1,9"], "'9' matches no weight"),
        (["optim.groups=[{match:x,lr:1}]"], "optim.groups.0.match"),
        (["optim.groups=[{match:1,lr:1,lr_scale:1}]"], "not both"),
        (["train.reinit=3"], "reload="),
        (["train.ema=1"], "train.ema"),
    ],
)
def test_settings_that_cannot_apply_are_refused(cli, words, expected):
    assert expected in cli.refused(*QUICK, *words)
