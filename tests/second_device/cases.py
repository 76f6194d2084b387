"""Run by test_second_device.py, or by name: `scripts/test -n 0 tests/second_device/cases.py`."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestrator.training.fused import engine as fused
from orchestrator.training.local import LocalEngine
from tests.experiments import EXPERIMENTS, experiment
from tests.fusion import ADAMW, CONVOLUTIONAL, EXTRAS, WORK, assert_all_twins, fused_sweep
from tests.recipes import EVERY_STEP, assert_close_run, cuts, own_run
from tests.second_device import device
from tests.support import QUICK, history

device.install()
CPU, GPU = "resources.gpus=0", "resources.gpus=1"
# A click model's tables, and the scores that its exact AUC needs, stay on the host.
WAITS_PER_STEP = {"ctr": 5}

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.fixture
def steps(monkeypatch):
    """What each training step in the test has done on the device, but for an epoch's first."""
    counted = []

    def counting(train):
        def wrapper(*arguments):
            epoch, marks = train(*arguments), []
            try:
                while True:
                    yield next(epoch)
                    marks.append(device.counts.copy())
            except StopIteration as end:
                counted.extend(after - before for before, after in pairwise(marks[1:]))
                return end.value

        return wrapper

    monkeypatch.setattr(LocalEngine, "train_epoch", counting(LocalEngine.train_epoch))
    stacked = counting(fused.train_stacked_epoch)
    monkeypatch.setattr("orchestrator.trainables.builtin.stacked.train_stacked_epoch", stacked)
    return counted


def assert_waits(steps, most):
    assert steps and all(step["operations"] for step in steps)
    assert max(step["waits"] for step in steps) <= most


def test_the_device_refuses_a_mix_up_and_counts_a_wait():
    there = torch.ones(2, device=device.NAME)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    before = device.counts["waits"]
    assert (there.sum().item(), there.tolist(), len(there[there > 0])) == (2, [1, 1], 2)
    assert device.counts["waits"] == before + 3


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_trains_without_waiting_and_scores_alike_on_the_cpu(cli, steps, name):
    run = cli.ok(*experiment(name), "train.epochs=1")
    assert_waits(steps, WAITS_PER_STEP.get(name, 0))
    scored = cli.ok("eval", run["run"], CPU)["metrics"]
    assert scored["val_loss"] == pytest.approx(run["metrics"]["val_loss"], rel=1e-5)


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU), (GPU, GPU)])
def test_a_run_goes_on_inside_an_epoch_on_either_device(cli, tmp_path, first, second):
    words = (*QUICK, "optim=adamw", "train.ema=0.9", "train.accumulate=2", "train.clip_norm=1")
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*words, "train.log_every=1", first, EVERY_STEP)
    assert_close_run(cli.ok("resume", "last", f"output_dir={states[2]}", second), whole)


@pytest.mark.usefixtures("without_pictures")
def test_the_user_s_own_parts_train_alike(cli):
    words = (*own_run("Points", 0), "launcher=local", "resources.cpus=1")
    assert_close_run(cli.ok(*words, GPU), cli.ok(*words, CPU))


@pytest.mark.parametrize("work", ["convolutional", "regression"])
def test_a_stack_trains_without_waiting_and_matches_its_twins(cli, steps, work):
    words = WORK[work]() if work in WORK else (CONVOLUTIONAL, *EXTRAS)
    assert_all_twins(cli, *words, *ADAMW)
    assert_waits(steps, 0)


def test_a_sweep_that_began_fused_on_the_cpu_goes_on_fused(cli, steps):
    sweep = fused_sweep(cli, *ADAMW, CPU)
    steps.clear()
    done = cli("resume", sweep["sweep"], "train.epochs=3", GPU, "--json")
    assert [len(history(trial)) for trial in done.json["trials"]] == [3] * 4
    assert "one by one" not in done.err
    assert_waits(steps, 0)


@pytest.mark.usefixtures("without_pictures")
def test_the_verbs_take_a_model_that_was_trained_there(cli):
    run, text = cli.ok(*QUICK)["run"], cli.ok(*experiment("lstm"), "train.epochs=1")["run"]
    np.save("digits.npy", np.zeros((2, 8, 8), np.float32))
    cli.ok("predict", run, "--input", "digits.npy", "--output", "classes.csv")
    assert len(Path("classes.csv").read_text().splitlines()) == 3
    cli.ok("export", run, "--output", "exported")
    cli.ok("diff", run, cli.ok(f"reload={run}", "train.epochs=1")["run"])
    cli.ok("sample", text)
    assert cli.ok("doctor")["gpus"][0]["device"] == f"{device.NAME}:0"
