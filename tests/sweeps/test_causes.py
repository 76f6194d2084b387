"""Why a trial ended is stored as data, so no decision depends on the words of a message."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.store.runs import Cause, Outcome, StopRequest
from tests.support import QUICK

SWEEP = ("-m", *QUICK, "data.limit=40", "model.layers.1.nop=4", "sweep.fuse=off", "train.epochs=4")
# As the releases of format 1 wrote them.
FIRST_REASONS = {
    "no new best for 2 epoch(s) (train.patience)": Cause.PATIENCE,
    "it reported past train.epochs": Cause.PAST_EPOCHS,
    "stopped by the user (orchestrator stop)": Cause.RUN_STOPPED,
    "the sweep was stopped (orchestrator stop)": Cause.SWEEP_STOPPED,
    "the sweep's time ran out (sweep.max_minutes)": Cause.SWEEP_MINUTES,
    "the sweep's epochs ran out (sweep.budget_epochs)": Cause.SWEEP_EPOCHS,
    "the sweep reached its target (sweep.target)": Cause.SWEEP_TARGET,
    "pruned: it was not promoted": Cause.NOT_PROMOTED,
    "pruned by ASHA": Cause.PRUNED,
    "a scheduler's own words": Cause.PRUNED,
}

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def decisions(sweep):
    trials = [(t["params"], t["status"], t["epochs"]) for t in sweep["trials"]]
    ranking = [(entry["params"], entry["counts"]) for entry in sweep["ranking"]]
    return trials, ranking, sweep["counts"], sweep["best_params"]


@pytest.mark.parametrize(
    ("settings", "lifted", "cause"),
    [
        (("optim.lr=0,0.1", "train.patience=1"), "train.patience=2", Cause.PATIENCE),
        (("optim.lr=0.1,0.01", "sweep.target=-100"), "sweep.target=100", Cause.SWEEP_TARGET),
        (
            ("optim.lr=interval(0.01,0.1)", "sweep.scheduler=promote", "sweep.trials=3"),
            "sweep.trials=6",
            Cause.NOT_PROMOTED,
        ),
    ],
)
def test_a_sweep_with_reworded_reasons_ranks_and_resumes_the_same(cli, settings, lifted, cause):
    sweep = cli.ok(*SWEEP, *settings)
    shutil.copytree("outputs", "reworded")
    causes = set()
    for name in (Outcome.FILE, StopRequest.FILE):
        for path in Path("reworded").glob(f"sweeps/*/trials/*/{name}"):
            if (record := json.loads(path.read_text()))["reason"]:
                causes.add(record["cause"])
                path.write_text(json.dumps(record | {"reason": "other words"}))
    assert cause in causes

    shown = decisions(cli.ok("runs", "last"))
    assert decisions(cli.ok("runs", "last", "output_dir=reworded")) == shown
    resumed = decisions(cli.ok("resume", "last", lifted))
    assert resumed != decisions(sweep)
    assert decisions(cli.ok("resume", "last", lifted, "output_dir=reworded")) == resumed


def read_from_format_1(record, folder, **fields):
    (folder / record.FILE).write_text(json.dumps({"format_version": 1, **fields}))
    return record.read(folder)


@pytest.mark.parametrize(("reason", "cause"), FIRST_REASONS.items())
def test_the_sentences_of_format_1_become_causes(tmp_path, reason, cause):
    outcome = read_from_format_1(Outcome, tmp_path, status="stopped", time=0, reason=reason)
    assert (outcome.cause, outcome.reason) == (cause, reason)
    assert read_from_format_1(StopRequest, tmp_path, reason=reason).cause == cause


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("It was ended after trial.max_minutes=1", Cause.TRIAL_MINUTES), ("no new best for", None)],
)
def test_of_the_failures_of_format_1_only_a_time_limit_has_a_cause(tmp_path, reason, cause):
    outcome = read_from_format_1(Outcome, tmp_path, status="failed", time=0, reason=reason)
    assert outcome.cause == cause
