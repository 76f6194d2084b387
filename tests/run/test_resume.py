import json
import shutil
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
)


@pytest.mark.parametrize("optim", [pytest.param("sgd", marks=pytest.mark.long), "adamw"])
def test_a_kill_between_any_two_writes_resumes_bit_for_bit(cli, tmp_path, optim):
    words = (*NOISY, f"optim={optim}", "launcher=local", "data.limit=100", "train.epochs=4")
    with crash_states(tmp_path / "outputs", tmp_path / "states") as states:
        whole = cli.ok(*words)
    resumable = [state for state in states if list(state.glob("runs/[!.]*"))]
    assert len(resumable) > 25
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.tasks.classification.confusion_picture", lambda *_: b"")
        for state in resumable:
            resumed = cli.ok("resume", "last", f"output_dir={state}")
            assert_same_run(resumed, whole)
            assert resumed["metrics"]["test_loss"] == whole["metrics"]["test_loss"]


def test_extending_at_a_constant_rate_equals_the_longer_run(cli):
    cli.ok(*QUICK)
    assert_same_run(cli.ok("resume", "last", "train.epochs=5"), cli.ok(*QUICK, "train.epochs=5"))


def test_extending_a_cosine_run_says_what_happens_to_the_rate(cli):
    cli.ok(*QUICK, "schedule=cosine", "optim.lr=0.1")
    done = cli("resume", "last", "train.epochs=6", "--json")
    assert "to 0.05 as epoch 4 begins" in done.err
    longer = cli.ok(*QUICK, "schedule=cosine", "optim.lr=0.1", "train.epochs=6")
    assert [line["lr"] for line in history(done.json)[3:]] == [x["lr"] for x in history(longer)[3:]]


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
