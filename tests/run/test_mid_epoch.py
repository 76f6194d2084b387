from pathlib import Path

import pytest
import torch

from orchestrator.launch.worker import work
from orchestrator.run.events import Assignment, Job, Notice, WorkerResources
from orchestrator.run.recorder import Recorder
from orchestrator.store.runs import Cause, RunFolder, StopRequest
from tests.recipes import (
    EVERY_STEP,
    LEARNED_STATE,
    cuts,
    language_run,
    logged,
    own_run,
    regression_run,
)
from tests.support import NOISY, QUICK, assert_same_run, crash_states, history

pytestmark = pytest.mark.usefixtures("without_pictures")
LOCAL = ("launcher=local", "resources.cpus=1")
SHORT = (*NOISY, "data.limit=100", "train.epochs=2", "train.batch_size=30")
PLAIN_STATE = (
    "{type:recurrent,states:{h:{size:6}},step:[{from:h,to:g,layers:[{type:fc,nop:6}]},"
    "{from:[x,g],to:h,layers:[{type:join,dim:2},{type:fc,nop:6}]}]}"
)
RUNS = {
    "noisy": lambda: SHORT,
    "extended": lambda: (
        *(*SHORT, "train.batch_size=15", "optim=adamw", "train.precision=fp16"),
        *("train.freeze=0.bias", "train.accumulate=2", "train.ema=0.9", "train.log_every=1"),
    ),
    "autoencoder": lambda: ("+exp=autoencoder", "data.limit=100", "train.epochs=2"),
    "regression": regression_run,
    "lstm": lambda: language_run("{type:lstm,nop:8,depth:2,dropout:0.2}"),
    "recurrent": lambda: language_run(LEARNED_STATE),
    "half": lambda: (*language_run(PLAIN_STATE), "train.precision=bf16"),
    "own": lambda: own_run("Points", noise=0.3),
    "stream": lambda: own_run("Stream", noise=0.3),
}


def run_in(state):
    return RunFolder(next(state.glob("runs/[!.]*")))


@pytest.mark.parametrize("kind", RUNS)
def test_a_resume_inside_an_epoch_is_bit_for_bit(cli, tmp_path, kind):
    words = (*RUNS[kind](), *LOCAL)
    whole = cli.ok(*words, "output_dir=whole")
    with cuts(tmp_path / "cuts") as states:
        saving = cli.ok(*words, EVERY_STEP)
    assert_same_run(saving, whole)
    assert not list(Path(saving["dir"]).glob("checkpoints/midway-*"))
    steps = len(states) // 2
    assert steps > 1
    # The end of an epoch's training, and two places inside the next.
    for epochs, done in {(0, steps), (1, 1), (1, steps - 1)}:
        state = states[epochs * steps + done - 1]
        assert run_in(state).progress() == (epochs, done)
        # Without the key, a checkpoint that is there still counts.
        words = ("resume", "last", f"output_dir={state}", "checkpoint.every_minutes=null")
        resumed = cli(*words, "--json", "--trust-code")
        assert f"after step {done} of epoch {epochs + 1}" in resumed.err
        assert_same_run(resumed.json, whole)
        assert logged(resumed.json) == logged(whole)


def test_a_kill_between_any_two_writes_loses_nothing(cli, tmp_path):
    words = (*SHORT, *LOCAL, "train.batch_size=40", "train.log_every=1", EVERY_STEP)
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=3) as states:
        whole = cli.ok(*words)
    resumable = [state for state in states if list(state.glob("runs/[!.]*"))]
    progress = [run_in(state).progress() for state in resumable]
    assert progress == sorted(progress)
    assert {(0, 0), (0, 2), (1, 2), (2, 0)} <= set(progress)
    for state in resumable:
        resumed = cli.ok("resume", "last", f"output_dir={state}")
        assert_same_run(resumed, whole)
        assert logged(resumed) == logged(whole)
        assert not list(state.glob("runs/*/checkpoints/midway-*"))


@pytest.mark.parametrize(
    ("damaged", "expected"),
    [
        ("midway-*3/state.safetensors", "goes back to step 2 of epoch 2"),
        ("midway-*3/manifest.json", "goes back to step 2 of epoch 2"),
        ("midway-*/model.safetensors", "goes back to the start of epoch 2"),
    ],
)
def test_a_damaged_one_is_passed_over_aloud(cli, tmp_path, damaged, expected):
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*SHORT, *LOCAL, EVERY_STEP)
    for path in run_in(states[6]).checkpoints.glob(damaged):
        path.write_bytes(path.read_bytes()[:-20])
    done = cli("resume", "last", f"output_dir={states[6]}", "--json")
    assert expected in done.err
    assert damaged.partition("/")[2] in done.err
    assert_same_run(done.json, whole)


def test_it_is_neither_best_nor_last(cli, tmp_path):
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*SHORT, *LOCAL, EVERY_STEP)
    (run,) = cli.ok("runs", f"output_dir={states[5]}")
    assert {Path(path).name for path in run["checkpoints"].values()} == {"epoch-0001"}
    scored = cli.ok("eval", "last", f"output_dir={states[5]}", *LOCAL)
    assert scored["metrics"]["val_loss"] == history(whole)[0]["val_loss"]
    assert "checkpoint" in cli.refused("eval", "last", f"output_dir={states[0]}")


def test_recurrent_state_goes_on_in_another_precision(cli, tmp_path, monkeypatch):
    """As train.precision=auto has it on a GPU, and then on a CPU."""
    with cuts(tmp_path / "cuts") as states, monkeypatch.context() as patch:
        patch.setattr("orchestrator.training.trainer._compute_dtype", lambda *_: torch.float16)
        whole = cli.ok(*language_run(PLAIN_STATE), *LOCAL, EVERY_STEP)
    resumed = cli.ok("resume", "last", f"output_dir={states[0]}")
    assert resumed["metrics"]["val_loss"] == pytest.approx(whole["metrics"]["val_loss"], rel=1e-2)


def test_a_resume_to_another_length_says_what_becomes_of_the_saved_steps(cli, tmp_path):
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*SHORT, *LOCAL, EVERY_STEP)
    longer = cli("resume", "last", f"output_dir={states[1]}", "train.epochs=3", "--json")
    assert "after step 2 of epoch 1. Those steps had the rates of train.epochs=2." in longer.err
    assert "as epoch 1 goes on" in longer.err
    shorter = cli("resume", "last", f"output_dir={states[5]}", "train.epochs=1", "--json")
    assert "goes on after step" not in shorter.err
    assert history(shorter.json) == history(whole)[:1]
    assert run_in(states[5]).progress() == (1, 0)


def test_a_stopped_run_keeps_its_steps_for_a_resume(cli, tmp_path):
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*SHORT, *LOCAL, EVERY_STEP)
    folder = run_in(states[5])
    StopRequest(reason="enough", cause=Cause.RUN_STOPPED).write(folder.path)
    run = Assignment(folder, folder.record().config)
    events = list(work(Job((run,)), WorkerResources(1, 0, 1)))
    assert folder.outcome().status == "stopped"
    assert not any(isinstance(event, Notice) for event in events)
    done = cli("resume", "last", f"output_dir={states[5]}", "--json")
    assert "goes on after step 2 of epoch 2" in done.err
    assert_same_run(done.json, whole)


def test_on_s3_a_failed_run_goes_on_inside_its_epoch(cli, bucket, monkeypatch):
    whole, save = cli.ok(*SHORT, *LOCAL), Recorder.save_mid_epoch

    def save_and_fail(recorder, steps, *rest):
        save(recorder, steps, *rest)
        if steps == 3:
            raise RuntimeError("cut")

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "save_mid_epoch", save_and_fail)
        assert cli(*SHORT, *LOCAL, EVERY_STEP, f"output_dir={bucket}").status == 1
    done = cli("resume", "last", f"output_dir={bucket}", "--json")
    assert "goes on after step 3 of epoch 1" in done.err
    for name in ("train_loss", "test_loss"):
        assert done.json["metrics"][name] == whole["metrics"][name]


def test_nothing_is_saved_before_it_is_due(cli, tmp_path):
    with cuts(tmp_path / "cuts") as states:
        cli.ok(*QUICK, "checkpoint.every_minutes=60")
    assert not states


def test_a_sweep_with_the_key_does_not_fuse(cli, tmp_path, without_charts):
    words = ("-m", *QUICK, "train.epochs=1", "train.batch_size=100", "seed=1,2,3,4")
    with cuts(tmp_path / "cuts") as states:
        cli.ok(*words, EVERY_STEP)
    assert len(states) == 4 * 2


def test_what_cannot_go_on_exactly_is_refused(cli):
    recent = "task.metrics={recent:{_target_:parts.Recent}}"
    assert "keeps a deque in 'by_class'" in cli.refused(*own_run("Points", 0), recent, EVERY_STEP)
    for other in ("engine=paramserver", "trainer={_target_:parts.margin}"):
        assert "Set checkpoint.every_minutes=null" in cli.refused(*QUICK, other, EVERY_STEP)
