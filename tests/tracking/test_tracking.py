import pickle
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.redact import redact_text
from orchestrator.run.events import Assignment
from orchestrator.store.runs import RunFolder
from orchestrator.tracking.failures import reason_for
from orchestrator.tracking.target import with_escaped_password
from tests.support import (
    QUICK,
    history,
    logged_steps,
    mlflow_client,
    mlflow_runs,
)


def git(*words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def test_mlflow_shows_the_run_and_follows_a_move_and_an_extension(tracked_cli, tmp_path):
    git("init", "-q")
    Path("notes.txt").write_text("before\n")
    git("add", "notes.txt")
    git("commit", "-qm", "start")
    Path("notes.txt").write_text("postgresql://me:hunter2@db/x\n")
    first = tracked_cli.ok(*QUICK, "+vars.long=" + "x" * 7000)
    moved = Path("outputs").rename(tmp_path / "été 100% done?")

    result = tracked_cli.ok("resume", first["mlflow_run"], "train.epochs=5", f"output_dir={moved}")

    client = mlflow_client(moved)
    (run,) = mlflow_runs(client)
    run_id, params, tags = run.info.run_id, run.data.params, run.data.tags
    assert (run_id, run.info.status) == (first["mlflow_run"], "FINISHED")
    points = sorted(client.get_metric_history(run_id, "neg_loss"), key=lambda point: point.step)
    assert [(p.step, p.value) for p in points] == [
        (x["epoch"], x["neg_loss"]) for x in history(result)
    ]
    assert run.data.metrics["test_err1"] == result["metrics"]["test_err1"]
    assert (params["optim.lr"], params["model.layers.1.nop"]) == ("0.05", "128")
    assert (params["train.epochs"], tags["changed.train.epochs"]) == ("3", "5")
    assert tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD")
    assert "+exp=digits" in tags["orchestrator.command"]
    assert {"version.torch", "version.ray", "orchestrator.data_fingerprint"} <= tags.keys()
    files = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert files == {"config.yaml", "git.diff", "confusion_matrix.png"}
    assert not Path("outputs").exists()
    diff = next(moved.glob("mlartifacts/**/git.diff")).read_text()
    assert "-before" in diff
    assert "hunter2" not in diff


def test_sync_builds_the_view_from_the_folders_once(cli, tmp_path):
    finished = cli.ok(*QUICK)
    diverged = cli(*QUICK, "optim.lr=1e30", "--json").json
    interrupted = cli.ok(*QUICK)
    Path(interrupted["dir"], "outcome.json").unlink()
    cli.ok("sync")
    for link in tmp_path.glob("outputs/runs/*/mlflow.json"):
        link.unlink()  # as after a crash just as MLflow had created the run
    cli.ok("sync")

    client = mlflow_client(tmp_path / "outputs")
    runs = {run.data.tags["orchestrator.id"]: run.info for run in mlflow_runs(client)}
    statuses = [runs[run["run"]].status for run in (finished, diverged, interrupted)]
    assert statuses == ["FINISHED", "FAILED", "KILLED"]
    assert len(mlflow_runs(client)) == 3
    assert logged_steps(client, runs[finished["run"]].run_id) == [1, 2, 3]
    assert logged_steps(client, runs[finished["run"]].run_id, "test_loss") == [3]

    client.delete_experiment(runs[finished["run"]].experiment_id)
    assert "was deleted. Using 'orchestrator-2'" in cli("sync").err
    assert len(mlflow_runs(client)) == 3


@given(st.text("abc@/:%#?!'", max_size=8), st.sampled_from(["https", "postgresql+psycopg2"]))
def test_no_password_survives_redaction(tail, scheme):
    assert redact_text(f"see {scheme}://me:SECRET{tail}@host/db") == f"see {scheme}://***@host/db"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://SECRET@host", "https://***@host"),
        ("postgresql://host/db?password=SECRET&a=1", "postgresql://host/db?password=***&a=1"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
    ],
)
def test_redaction(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://me:a/b#c@d@host/x", "https://me:a%2Fb%23c%40d@host/x"),
        ("https://me:a%2Fb@host", "https://me:a%2Fb@host"),
        ("postgresql://me:a@b@host/db?name=c@d", "postgresql://me:a%40b@host/db?name=c@d"),
        ("postgresql://host:5432/db?user=me@team", "postgresql://host:5432/db?user=me@team"),
        ("sqlite:////a:b@c/mlflow.db", "sqlite:////a:b@c/mlflow.db"),
    ],
)
def test_no_part_of_a_password_is_taken_for_the_host(uri, expected):
    assert with_escaped_password(uri) == expected


def test_a_password_is_masked_before_an_error_is_cut_short():
    assert "SECRET" not in reason_for(OSError(f"request to http://me:{'SECRET' * 99}@host failed"))


def test_a_password_that_could_not_be_masked_is_refused_unseen(cli):
    message = cli.refused("check", "tracking.uri='http://me:SECRET too@127.0.0.1:1'")
    assert "%20" in message
    assert "SECRET" not in message


def test_a_job_holds_no_password_since_tune_writes_it_to_disk(tmp_path):
    config = {"tracking": {"uri": "https://me:SECRET@host"}}
    assert b"SECRET" not in pickle.dumps(Assignment(RunFolder(tmp_path), config))
