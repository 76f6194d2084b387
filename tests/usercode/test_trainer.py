import threading
from pathlib import Path

import pytest

import orchestrator
from tests.support import assert_same_run, crash_states, history

JOB = """
import os
def train(config, context):
    options = config["trainer"]
    total = context.restore() or 0.0
    for epoch in context.epochs():
        if os.path.exists(f"fail-{epoch}"):
            raise OSError("the disk is gone")
        with open("trained", "a") as log:
            log.write(f"{epoch} ")
        total += config["optim"]["lr"] * (1 + torch.rand(()).item() / 100)
        context.report({"val_loss": -total}, None if epoch % options.get("every", 1) else total)
    return {"test_total": total}
def says(config, context):
    while text := config["trainer"]["text"]:
        context.report(*eval(text))
"""
TRAIN = "trainer._target_=job.train"


def test_it_goes_on_from_its_last_saved_state(cli, project):
    words = (*project(job=JOB), TRAIN, "trainer.every=4", "train.epochs=9")
    whole = cli.ok(*words)
    Path("fail-8").touch()
    failed = cli(*words, "--json")
    assert (failed.status, failed.json["epochs"]) == (1, 7)
    assert 'raise OSError("the disk is gone")' in failed.err
    Path("fail-8").unlink()
    Path("trained").unlink()
    resumed = cli.ok("resume", "last")
    assert Path("trained").read_text() == "5 6 7 8 9 "
    assert_same_run(whole, resumed)
    assert resumed["metrics"]["test_total"] == whole["metrics"]["test_total"]


def test_a_crash_at_any_moment_loses_nothing(cli, project, tmp_path):
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=3) as states:
        whole = cli.ok(*project(job=JOB), TRAIN, "trainer.every=2")
    runs = [run for state in states for run in state.glob("runs/[!.]*")]
    assert len(runs) > 4
    for run in runs:
        resumed = cli.ok("resume", run, "--trust-code")
        assert history(resumed) == history(whole)
        assert resumed["metrics"]["test_total"] == whole["metrics"]["test_total"]


def test_a_population_passes_its_state_on(cli, project):
    words = (*project(job=JOB), TRAIN, "train.epochs=4", "sweep.scheduler=pbt")
    sweep = cli.ok("-m", *words, "optim.lr=interval(0.1,1)", "sweep.trials=3")
    at_pause = sorted((history(trial) for trial in sweep["trials"]), key=lambda h: h[1]["neg_loss"])
    assert at_pause[0][2]["neg_loss"] > at_pause[-1][1]["neg_loss"]
    assert not [thread for thread in threading.enumerate() if thread.name == "trainer"]


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("[dict(val_loss=1)]", "stopped", "past train.epochs"),
        ("[dict(val_loss=1e999)]", "diverged", "val_loss"),
        ("[dict(score=1)]", "failed", "objective.metric"),
        ("[dict(val_loss=torch.ones(2))]", "failed", "not one number"),
        ("[dict(val_loss=1, epoch=1)]", "failed", "another name"),
        ("[dict(val_loss=1), dict(file=object())]", "failed", "object at 'file'"),
        ("exit(3)", "failed", "SystemExit"),
        ("", "failed", "without a result"),
    ],
)
def test_how_it_ends(cli, project, text, status, reason):
    run = cli(*project(job=JOB), f"trainer={{_target_:job.says,text:'{text}'}}", "--json").json
    assert run["status"] == status
    assert reason in run["reason"]


def test_its_state_can_be_loaded_and_reloaded_but_not_evaluated(cli, project):
    run = cli.ok(*project(job=JOB), TRAIN)
    assert orchestrator.load_state("last") == run["metrics"]["test_total"]
    assert "load_state" in cli.refused("eval", "last")
    again = cli.ok("reload=last", "resources.cpus=1")
    assert again["metrics"]["test_total"] == pytest.approx(2 * run["metrics"]["test_total"])
