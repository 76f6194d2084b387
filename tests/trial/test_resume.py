import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from orchestrator.store.runs import RunFolder
from tests.support import (
    NOISY,
    QUICK,
    assert_same_run,
    crash_states,
    history,
    is_alive,
    logged_steps,
    mlflow_client,
    mlflow_runs,
    saved_epochs,
    wait_until,
)


@pytest.mark.parametrize("optim", ["sgd", "adamw"])
def test_a_kill_between_any_two_writes_resumes_bit_for_bit(cli, tmp_path, optim):
    words = (*NOISY, f"optim={optim}", "launcher=local", "data.limit=100", "train.epochs=4")
    with crash_states(tmp_path / "outputs", tmp_path / "states") as states:
        whole = cli.ok(*words)
    resumable = [state for state in states if list(state.glob("runs/[!.]*"))]
    assert len(resumable) > 25
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.training.classification.confusion_picture", lambda *_: b"")
        for state in resumable:
            resumed = cli.ok("resume", "last", f"output_dir={state}")
            assert_same_run(resumed, whole)
            assert resumed["metrics"]["test_loss"] == whole["metrics"]["test_loss"]


def test_sigkill_on_ray_resumes_as_the_local_launcher_trains(cli, shell, tmp_path):
    words = (*NOISY, "train.epochs=40")
    whole = cli.ok(*words, "launcher=local", "output_dir=whole")
    output_dir = tmp_path / "outputs"
    driver = shell.start(*words)
    wait_until(
        lambda: saved_epochs(output_dir) >= 3 and list(output_dir.glob("*/*/mlflow.json")), driver
    )
    family = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    assert len(family) > 3
    wait_until(lambda: not any(map(is_alive, family)), seconds=45)
    assert [run["status"] for run in cli.ok("runs")] == ["interrupted"]

    resumed = shell.ok("resume", "last")

    assert resumed["status"] == "finished"
    assert_same_run(resumed, whole)
    client = mlflow_client(output_dir)
    (run,) = mlflow_runs(client)
    assert (run.info.run_id, run.info.status) == (resumed["mlflow_run"], "FINISHED")
    for metric in ("neg_loss", "train_loss", "lr"):
        assert logged_steps(client, run.info.run_id, metric) == list(range(1, 41))


@pytest.mark.parametrize(
    ("launcher", "number"), [("ray", signal.SIGTERM), ("local", signal.SIGINT)]
)
def test_a_signal_stops_cleanly_and_says_how_to_resume(cli, shell, tmp_path, launcher, number):
    driver = shell.start(*QUICK, f"launcher={launcher}", "train.epochs=100000", "--json")
    wait_until(lambda: saved_epochs(tmp_path / "outputs") >= 2, driver)
    assert "another process" in cli.refused("resume", "last")
    assert [run["status"] for run in cli.ok("runs")] == ["running"]
    family = driver.children(recursive=True)

    driver.send_signal(number)
    done = shell.finish(driver)

    assert done.status == 128 + number
    assert done.json["status"] == "interrupted"
    assert f"resume {done.json['run']}" in done.err
    assert "Traceback" not in done.err
    wait_until(lambda: not any(map(is_alive, family)), seconds=5)
    assert [run.info.status for run in mlflow_runs(mlflow_client(tmp_path / "outputs"))] == [
        "KILLED"
    ]


def test_extending_at_a_constant_rate_equals_the_longer_run(cli):
    cli.ok(*QUICK)
    assert_same_run(cli.ok("resume", "last", "train.epochs=5"), cli.ok(*QUICK, "train.epochs=5"))


def test_extending_a_cosine_run_says_what_happens_to_the_rate(cli):
    cli.ok(*QUICK, "schedule=cosine", "optim.lr=0.1")
    done = cli("resume", "last", "train.epochs=6", "--json")
    assert "to 0.05 as epoch 4 begins" in done.err
    longer = cli.ok(*QUICK, "schedule=cosine", "optim.lr=0.1", "train.epochs=6")
    assert [line["lr"] for line in history(done.json)[3:]] == [x["lr"] for x in history(longer)[3:]]


@pytest.mark.parametrize("file", ["model.safetensors", "state.safetensors", "manifest.json"])
def test_a_damaged_last_checkpoint_costs_one_epoch(cli, file):
    damaged = Path(cli.ok(*QUICK)["checkpoints"]["last"], file)
    damaged.write_bytes(damaged.read_bytes()[:-20])
    done = cli("resume", "last", "train.epochs=4", "--json")
    assert file in done.err
    assert "goes back to epoch 3" in done.err
    assert_same_run(done.json, cli.ok(*QUICK, "train.epochs=4"))


def test_with_no_whole_checkpoint_nothing_is_overwritten(cli):
    run = cli.ok(*QUICK)
    for path in Path(run["dir"]).glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"junk")
    assert "no whole checkpoint" in cli.refused("resume", "last", "train.epochs=5")
    assert len(history(run)) == 3


def test_a_full_disk_fails_the_run_and_keeps_the_last_checkpoint(cli, monkeypatch):
    from orchestrator.store import checkpoints

    write, writes = checkpoints.write_synced, []

    def until_full(path, content):
        writes.append(path)
        write(Path("/dev/full") if len(writes) == 8 else path, content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_synced", until_full)
        done = cli(*QUICK, "--json")
    assert (done.status, done.json["status"], done.json["epochs"]) == (1, "failed", 2)
    assert "No space left" in done.err
    assert "Traceback" not in done.err
    assert_same_run(cli.ok("resume", "last"), cli.ok(*QUICK))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optim.lr=0.5", "reload="),
        ("train.epochs=2", "has done 3 epochs"),
        ("train.epoch=9", "Did you mean train.epochs"),
        ("sweep.trials=4", "reload="),
        ("resources.cpus=9999", "resources.cpus"),
    ],
)
def test_resume_refuses_and_leaves_the_run_as_it_was(cli, override, expected):
    before = cli.ok(*QUICK)
    assert expected in cli.refused("resume", "last", override)
    assert cli.ok("runs") == [before]


def test_changed_data_is_refused_and_moved_data_is_not(cli, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 3
    np.savez("a.npz", x=x, y=y)
    cli.ok(*QUICK, "data=arrays", "data.path=a.npz")
    shutil.copy("a.npz", "moved.npz")
    np.savez("a.npz", x=x, y=y[::-1])
    assert "has changed" in cli.refused("resume", "last", "train.epochs=4")
    assert cli.ok("resume", "last", "train.epochs=4", "data.path=moved.npz")["epochs"] == 4


@pytest.mark.parametrize("file", ["manifest.json", "run.json"])
def test_a_newer_format_is_refused_and_not_skipped(cli, file):
    run = cli.ok(*QUICK)
    path = Path(run["checkpoints"]["last"] if file == "manifest.json" else run["dir"], file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "newer" in cli.refused("resume", run["run"], "train.epochs=9")
    assert "newer" in cli.refused("eval", run["run"])


def test_a_reloaded_run_outlives_its_source(cli):
    source = cli.ok(*QUICK)
    follower = cli.ok(f"reload={source['run']}", "train.epochs=2", "resources.cpus=1")
    expected = history(follower)
    shutil.rmtree(source["dir"])
    folder = RunFolder(Path(follower["dir"]))
    folder.reopen()
    folder.keep_only([])
    folder.rewrite_history([])
    assert history(cli.ok("resume", follower["run"])) == expected
