"""A length in steps: reports, schedules, and an exact resume from inside a pass."""

from pathlib import Path

import numpy as np
import pytest
import torch

from orchestrator.optim.schedules import SCHEDULES, Series
from tests.recipes import EVERY_STEP, cuts, language_run
from tests.support import NOISY, QUICK, assert_same_run, history, mlflow_client, weights

pytestmark = pytest.mark.usefixtures("without_pictures")
# Four steps to a pass.
DIGITS = (*NOISY, "launcher=local", "data.limit=200", "train.batch_size=25", "train.accumulate=2")


def same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def test_how_often_a_run_reports_changes_no_weight(cli):
    by_epochs = cli.ok(*DIGITS, "train.epochs=3")
    assert by_epochs["steps"] is None
    for every, reports in ((5, [5, 10, 12]), (4, [4, 8, 12]), (99, [12])):
        run = cli.ok(*DIGITS, "train.steps=12", f"train.eval_every={every}")
        same_weights(run, by_epochs)
        assert [line["optimiser_step"] for line in history(run)] == reports
        assert (run["steps"], run["epochs"]) == (12, len(reports))
        assert "optimiser_step" not in run["metrics"]


def test_equal_runs_save_equal_files_inside_a_pass(cli):
    def saved(seed):
        np.random.seed(seed)
        run = cli.ok(*DIGITS, "train.steps=3")
        return Path(run["checkpoints"]["last"], "state.safetensors").read_bytes()

    assert saved(1) == saved(2)


def test_recurrent_state_outlasts_a_report_and_a_resume(cli):
    words = (*language_run("{type:lstm,nop:8},{type:dropout,ratio:0.2}"), "launcher=local")
    words += ("schedule=constant", "schedule.warmup_epochs=0")
    whole = cli.ok(*words, "train.steps=40", "train.eval_every=40")
    cli.ok(*words, "train.steps=3", "train.eval_every=13")
    same_weights(whole, cli.ok("resume", "last", "train.steps=40"))


def test_a_resume_is_exact_after_any_step(cli, tmp_path):
    words = (*DIGITS, "train.steps=9", "train.eval_every=6", "train.ema=0.9", "optim=adamw")
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*words, "train.log_every=2", EVERY_STEP)
    assert len(states) == 9
    for state in states[2:8]:
        assert_same_run(whole, cli.ok("resume", "last", f"output_dir={state}"))


def test_an_extension_goes_on_from_a_report_that_was_out_of_turn(cli):
    words = (*DIGITS, "schedule=constant", "train.eval_every=5")
    whole = cli.ok(*words, "train.steps=13")
    cli.ok(*words, "train.steps=7")
    cli.ok("resume", "last", "train.steps=9")
    longer = cli.ok("resume", "last", "train.steps=13")
    same_weights(whole, longer)
    assert [line["optimiser_step"] for line in history(longer)] == [5, 7, 9, 10, 13]
    assert "has done 13 steps" in cli.refused("resume", "last", "train.steps=12")
    assert "train.steps" in cli.refused("resume", "last", "train.epochs=20")


def test_the_length_that_is_typed_wins_over_the_one_that_is_inherited(cli):
    assert cli.ok(*QUICK, "train.steps=20")["epochs"] == 10
    again = cli.ok("reload=last", "train.epochs=2", "resources.cpus=1")
    assert (again["steps"], again["epochs"]) == (None, 2)
    assert "train.steps" in cli.refused("resume", "last", "train.steps=20")
    assert "train.steps=N" in cli.refused(*QUICK, "train.eval_every=5")


def test_patience_counts_reports(cli):
    run = cli.ok(*QUICK, "optim.lr=0", "train.steps=99", "train.eval_every=3", "train.patience=2")
    assert (run["status"], run["steps"]) == ("stopped", 9)


def test_a_sweep_prunes_by_reports(cli, without_charts):
    words = (*QUICK, "train.steps=18", "train.eval_every=2", "sweep.scheduler=asha")
    trials = cli.ok("-m", *words, "optim.lr=0.1,0.03,0.01,0")["trials"]
    assert trials[0]["steps"] == 18
    assert trials[-1]["steps"] == 2 * trials[-1]["epochs"] < 18


def test_mlflows_step_is_the_optimisers(tracked_cli):
    tracked_cli.ok(*QUICK, "train.steps=7", "train.eval_every=3", "train.log_every=2")
    run = tracked_cli.ok("resume", "last", "train.steps=9")
    for metric, steps in (("val_loss", [3, 6, 7, 9]), ("step_loss", [2, 4, 6, 8])):
        points = mlflow_client("outputs").get_metric_history(run["mlflow_run"], metric)
        assert sorted(point.step for point in points) == steps


@pytest.mark.parametrize("warmup", ["warmup_steps=4", "warmup_epochs=1", "warmup_fraction=0.5"])
def test_a_warm_up_and_a_straight_line_down(cli, warmup):
    words = (*QUICK, "train.batch_size=50", "train.steps=8", "train.eval_every=1", "optim.lr=0.04")
    run = cli.ok(*words, "schedule=linear", f"schedule.{warmup}")
    assert [100 * line["lr"] for line in history(run)] == pytest.approx([1, 2, 3, 4, 4, 3, 2, 1])


@pytest.mark.parametrize(
    ("values", "mode", "share"),
    [
        ((3, 2, 2), "min", 1),
        ((3, 2, 2, 2), "min", 0.5),
        ((3, 2, 2, 2, 1, 1, 1), "min", 0.25),
        ((1, 2, 3, 4), "max", 1),
        ((-1, -1, -1), "max", 0.5),
        ((1, float("nan"), float("nan")), "min", 0.5),
    ],
)
def test_a_plateau(values, mode, share):
    schedule = SCHEDULES.validate({"name": "plateau", "patience": 1})
    assert schedule.rates(2, 10, 9, Series(values, mode))(0) == 2 * share


@pytest.mark.parametrize(
    "words",
    [
        ["schedule=plateau", "schedule.patience=0", "schedule.threshold=0.9"],
        [
            "schedule={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,"
            "factor:0.5,patience:0,threshold:0.9}"
        ],
    ],
)
def test_a_plateau_lowers_the_rate_and_resumes_exactly(cli, words):
    whole = cli.ok(*QUICK, *words, "optim.lr=0.01", "train.epochs=4")
    assert [line["lr"] for line in history(whole)] == [0.01, 0.01, 0.005, 0.0025]
    cli.ok(*QUICK, *words, "optim.lr=0.01", "train.epochs=2")
    assert_same_run(whole, cli.ok("resume", "last", "train.epochs=4"))


def test_trainable_is_the_opposite_of_freeze(cli):
    words = (*DIGITS, "train.epochs=1")
    run = cli.ok(*words, "train.trainable=6")
    assert_same_run(run, cli.ok(*words, "train.freeze=[0,1]"))
    report = cli.ok("check", *words, "train.trainable=6", "train.freeze=*.bias")
    assert (report["trainable_parameters"], report["parameters"]) == (640, 698)
    assert "matches no weight" in cli.refused(*words, "train.trainable=head")
    assert "nothing to train" in cli.refused(*words, "train.trainable=6", "train.freeze=6")
