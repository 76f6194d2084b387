"""`stop`, `rm` and `gc`."""

import io
from pathlib import Path

import pytest

import orchestrator
from orchestrator.run.events import EpochSaved
from orchestrator.store.checkpoints import Checkpoint
from tests.cli.verbs.made_up import FALLING
from tests.support import QUICK, crash_states, mlflow_client, mlflow_runs

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")
THREE = ("optim.lr=0.1,1,10", "sweep.keep_top=1")


def once_at(epoch, action, skipped=0):
    """A listener that acts when a run, after the `skipped` ones, has saved this epoch."""
    seen = []

    def listener(event):
        if isinstance(event, EpochSaved) and event.line["epoch"] == epoch:
            seen.append(event.run.id)
            if len(seen) == skipped + 1:
                action(event.run.id)

    return listener


def states_of(trials):
    return [(trial["status"], trial["epochs"]) for trial in trials]


def test_a_stopped_run_resumes(cli):
    run = orchestrator.train(*FALLING, listener=once_at(1, lambda run: cli.ok("stop", run)))
    assert (run.status, run.epochs) == ("stopped", 1)
    assert cli.ok("stop", run.run)["stopping"] is False
    assert states_of([cli.ok("resume", run.run)]) == [("finished", 3)]


def test_stopping_one_trial_leaves_the_others(cli):
    listener = once_at(1, lambda run: cli.ok("stop", run), skipped=1)
    sweep = orchestrator.sweep(*FALLING, *THREE, listener=listener).to_json()
    assert states_of(sweep["trials"]) == [("finished", 3), ("stopped", 1), ("finished", 3)]
    assert (sweep["status"], sweep["counts"]) == ("finished", {"finished": 2, "stopped": 1})
    assert states_of(cli.ok("resume", "last")["trials"]) == states_of(sweep["trials"])


def test_a_stopped_sweep_starts_nothing_more_and_resumes_whole(cli):
    listener = once_at(2, lambda _: cli.ok("stop", "last"), skipped=1)
    sweep = orchestrator.sweep(*FALLING, *THREE, "sweep.confirm=1", listener=listener).to_json()
    assert sweep["status"] == "stopped"
    assert states_of(sweep["trials"]) == [("finished", 3), ("stopped", 2)]

    resumed = cli.ok("resume", "last")
    assert (resumed["status"], states_of(resumed["trials"])) == ("finished", [("finished", 3)] * 6)


def test_a_live_sweep_is_neither_removed_nor_collected(cli):
    def tidy(trial):
        assert "is running" in cli.refused("rm", "last", "--yes")
        assert "is a trial" in cli.refused("rm", trial, "--yes")
        assert cli.ok("gc", "--yes")["removed"] == []

    sweep = orchestrator.sweep(*FALLING, *THREE, listener=once_at(3, tidy, skipped=2))
    assert all(trial.best_checkpoint for trial in sweep.trials)


def test_rm_shows_what_goes_and_asks(cli, monkeypatch):
    run = cli.ok(*FALLING)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert run["run"] in cli("rm", "last").out
    assert "Add --yes" in cli.refused("rm", "last")
    assert "Add --yes" in cli.refused("gc")
    assert cli.ok("runs") == [run]

    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    assert cli.ok("rm", "last") == {"removed": [run["run"]]}
    assert list(Path("outputs/runs").iterdir()) == []


def test_tags_and_removals_reach_mlflow(cli, tmp_path):
    kept = cli.ok(*FALLING, "name=kept", "tags=[old]")
    cli.ok("-m", *FALLING, "optim.lr=0.1,1")
    cli.ok("sync")

    cli.ok("tag", "kept", "old", "--remove")
    cli.ok("rm", "last", "--yes")

    (run,) = mlflow_runs(mlflow_client(tmp_path / "outputs"))
    assert run.data.tags["orchestrator.id"] == kept["run"]
    assert "tag.old" not in run.data.tags
    assert [path.name for path in tmp_path.glob("outputs/mlartifacts/*")] == [run.info.run_id]


def test_a_reloaded_run_can_go_but_not_one_whose_file_another_names(cli):
    source, named = cli.ok(*QUICK), cli.ok(*FALLING)
    child = cli.ok(f"reload={source['run']}", "train.epochs=1", "resources.cpus=1")
    older = Path(named["dir"], "checkpoints", "epoch-0002")
    user = cli.ok(*FALLING, f"trainer.teacher={older}/model.safetensors")

    cli.ok("gc", "--yes")
    cli.ok("rm", source["run"], "--yes")

    assert older.is_dir()
    assert cli.ok("resume", child["run"], "train.epochs=2")["epochs"] == 2
    assert user["run"] in cli.refused("rm", named["run"], "--yes")
    assert len(cli.ok("rm", named["run"], user["run"], "--yes")["removed"]) == 2


def test_gc_keeps_scores_leaders_tagged_trials_and_what_a_resume_needs(cli):
    interrupted = cli.ok(*FALLING)
    Path(interrupted["dir"], "outcome.json").unlink()
    sweep = cli.ok("-m", *FALLING, *THREE)
    best, middle, worst = sweep["trials"]
    cli.ok("tag", worst["run"], "interesting")

    freed = cli.ok("gc", "--yes")

    def left(run):
        return sorted(path.name[-1] for path in Path(run["dir"]).glob("checkpoints/*"))

    assert list(map(left, (interrupted, best, middle, worst))) == [["2", "3"], ["3"], [], ["3"]]
    assert freed["bytes"] > 0
    assert cli.ok("runs", "last")["ranking"] == sweep["ranking"]
    assert cli.ok("gc", "--yes")["removed"] == []
    assert cli.ok("resume", best["run"], "train.epochs=4")["epochs"] == 4


@pytest.mark.parametrize("words", [("rm", "last"), ("gc",)])
def test_a_kill_at_any_step_leaves_the_rest_whole(cli, tmp_path, words):
    run, sweep = cli.ok(*FALLING), cli.ok("-m", *FALLING, "optim.lr=0.1,1", "sweep.keep_top=1")
    with crash_states(tmp_path / "outputs", tmp_path / "states") as states:
        cli.ok(*words, "--yes")

    assert len(states) > 5
    for state in states:
        *sweeps, other = cli.ok("runs", f"output_dir={state}")
        assert other["metrics"] == run["metrics"]
        assert [found["ranking"] for found in sweeps] in ([], [sweep["ranking"]])
        for path in state.glob("*/[!.]*/**/checkpoints/epoch-*"):
            Checkpoint.open(path).verify()
        cli.ok("gc", "--yes", f"output_dir={state}")
        assert [path for path in state.rglob(".*") if path.is_dir()] == []
