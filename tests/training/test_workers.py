import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from orchestrator.training.data_parallel.worker import Worker
from tests.recipes import (
    EVERY_STEP,
    LEARNED_STATE,
    assert_close_run,
    cuts,
    language_run,
    own_parts,
    own_run,
    regression_run,
)
from tests.support import (
    NOISY,
    QUICK,
    assert_same_run,
    is_alive,
    wait_until,
    weights,
)

pytestmark = pytest.mark.usefixtures("shared_ray", "without_pictures")
# Half a CPU each, so that they fit on any machine that runs the tests.
LOCAL = ("launcher=local", "resources.cpus=0.5")
TWO, THREE = "resources.workers=2", "resources.workers=3"


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield

    def workers():
        family = filter(is_alive, psutil.Process().children(recursive=True))
        return [p for p in family if (p.as_dict(["name"])["name"] or "").startswith("ray::Worker")]

    wait_until(lambda: not workers(), seconds=60)


def resumed(cli, state, *words):
    done = cli("resume", "last", f"output_dir={state}", "--trust-code", "--json", *words)
    assert "goes on after step" in done.err
    return done.json


def test_two_workers_match_one(cli):
    words = (*QUICK, *LOCAL, "data.augment={flip:true,crop:1,cutout:2}", "train.batch_size=31")
    words += ("train.accumulate=2", "train.ema=0.9", "train.log_every=1", "train.clip_norm=1")
    words += ("train.freeze=1.bias", "schedule=cosine", "task.label_smoothing=0.1")
    shared = cli.ok(*words, TWO)
    assert_close_run(shared, cli.ok(*words))
    assert Path(shared["dir"], "artifacts", "confusion_matrix.png").is_file()


def test_the_users_parts_count_each_example_once_with_fewer_rows_than_workers(cli, tmp_path):
    """The last batch has two examples, in training and in validation."""
    words = (*own_run("Points", noise=0), *LOCAL, EVERY_STEP)
    alone = cli.ok(*words, "output_dir=alone")
    with cuts(tmp_path / "cuts") as states:
        shared = cli.ok(*words, THREE)
    assert_close_run(shared, alone)
    assert (shared["metrics"]["train_seen"], shared["metrics"]["val_seen"]) == (41, 9)
    assert_close_run(resumed(cli, states[5], "resources.workers=1"), alone)


def test_workers_on_unlike_cards_agree_on_a_precision_and_send_only_their_rows(cli, tmp_path):
    card = f"{{_target_:parts.OlderCard,claim:'{tmp_path / 'claim'}'}}"
    words = (*own_parts(), *QUICK, *LOCAL, "task.metrics={bytes:{_target_:parts.Memory}}")
    words += (f"model.layers=[{card},{{type:flatten}},{{type:fc,nop:auto}}]",)
    shared, alone = cli.ok(*words, TWO), cli.ok(*words, "train.precision=fp16")
    assert (tmp_path / "claim").exists()
    assert shared["metrics"]["train_bytes"] == shared["metrics"]["val_bytes"] == 8
    torch.testing.assert_close(weights(shared), weights(alone), rtol=0, atol=5e-3)


def test_a_lack_of_memory_in_nccl_is_not_taken_for_a_lost_worker(monkeypatch):
    error = torch.distributed.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\n"
        "ncclUnhandledCudaError: Call to CUDA function failed.\n"
        "Last error:\nCuda failure 2 'out of memory'"
    )
    monkeypatch.setattr(Worker, "ready", mock.Mock(side_effect=error))
    with pytest.raises(MemoryError, match="worker 2"):
        Worker(1, 2).call("ready")


def test_recurrent_state_goes_on_with_another_number_of_workers(cli, tmp_path):
    words = (*language_run("{type:lstm,nop:8,depth:2}," + LEARNED_STATE), *LOCAL, EVERY_STEP)
    with cuts(tmp_path / "alone") as before:
        alone = cli.ok(*words)
    with cuts(tmp_path / "shared") as after:
        assert_close_run(resumed(cli, before[0], TWO), alone)
    assert_close_run(resumed(cli, after[0], "resources.workers=1"), alone)


def test_a_killed_worker_changes_no_bit(cli, tmp_path):
    """With dropout, and batch norm on a last batch of three."""
    (tmp_path / "faults").mkdir()
    saboteur = f"{{_target_:parts.Saboteur,folder:'{tmp_path / 'faults'}',step:5}}"
    layers = f"model.layers=[{saboteur},{{type:flatten}},{{type:fc,nop:9}},{{type:bn}},"
    layers += "{type:dropout,ratio:0.3},{type:fc,nop:auto}]"
    words = (*own_parts(), *NOISY, *LOCAL, layers, "data.limit=99", "train.batch_size=32")
    words += ("train.epochs=2", "train.ema=0.9", TWO, EVERY_STEP)
    whole = cli.ok(*words)
    (tmp_path / "faults" / "kill").touch()
    # Ray reports deaths on sys.stdout, which under pytest is not the one that --json guards.
    with redirect_stdout(sys.stderr):
        done = cli(*words, "--json")
    assert "goes on from its last checkpoint" in done.err
    assert "goes on after step 1 of epoch 2" in done.err
    assert_same_run(done.json, whole)
    scored = cli.ok("eval", "last", *LOCAL)["metrics"]
    assert scored["val_loss"] == pytest.approx(whole["metrics"]["val_loss"], rel=1e-5)


def test_one_workers_exception_fails_the_run_while_the_other_waits(cli, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults" / "raise").touch()
    saboteur = f"{{_target_:parts.Saboteur,folder:'{tmp_path / 'faults'}',step:2}}"
    layers = f"model.layers=[{saboteur},{{type:flatten}},{{type:fc,nop:auto}}]"
    done = cli(*own_parts(), *QUICK, *LOCAL, layers, TWO, "--json")
    assert (done.status, done.json["status"]) == (1, "failed")
    assert "Worker 2 raised ValueError: the second worker's fault" in done.json["reason"]
    assert "parts.py" in done.err
    assert "goes on" not in done.err


@pytest.mark.long
def test_a_sweep_on_tune_outlives_a_trial_that_diverges(cli, without_charts):
    words = (*regression_run(), *LOCAL)
    sweep = cli.ok("-m", *words, "launcher=ray", TWO, "optim.lr=1e30,0.01", "sweep.scheduler=asha")
    assert [trial["status"] for trial in sweep["trials"]] == ["diverged", "finished"]
    assert_close_run(sweep["trials"][1], cli.ok(*words))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["engine=paramserver"], "engine.workers"),
        (["trainer={_target_:torch.add}"], "its own loop"),
        (["data=clicks", "data.path=log.txt"], "engine=paramserver engine.workers=2"),
        (["train.batch_size=1"], "cannot share a batch of 1"),
        ([NOISY[2], "train.batch_size=3"], "Use at least 4"),
    ],
)
def test_what_cannot_be_shared_is_refused(cli, words, expected):
    assert expected in cli.refused(*QUICK, *LOCAL, TWO, *words)
    assert not Path("outputs").exists()
