"""The simulated GPU under the real command, with Ray, MLflow and kills."""

import pytest

from tests.second_device.device import FATAL_DECAY
from tests.second_device.support import EAGER, SMALL, cifar_files, simulated
from tests.support import (
    assert_same_run,
    history,
    logged_steps,
    mlflow_client,
    saved_epochs,
    wait_until,
)

ALONE = "resources.gpus=1", EAGER, "launcher=local"
ON_RAY = *SMALL, "launcher=ray"


def killed_and_resumed(shell, words, epochs):
    process = shell.start(*words, env=simulated())
    wait_until(lambda: saved_epochs(shell.folder / "outputs") >= epochs, process)
    process.kill()
    process.wait()
    done = shell("resume", "last", "--json", env=simulated())
    assert done.status == 0 and "not replayed" not in done.err, done.err
    return done


@pytest.fixture
def cifar(tmp_path):
    small = "data.limit=40", "train.eval_batch_size=5", "resources.cpus=1"
    return "+exp=cifar", cifar_files(tmp_path / "cifar"), *small


@pytest.mark.long
def test_cifar_matches_its_eager_twin_after_a_kill(shell, cifar):
    words = *cifar, "train.batch_size=8", "train.epochs=4"
    run = killed_and_resumed(shell, words, epochs=1).json
    assert_same_run(run, shell.ok(*words, *ALONE, "output_dir=alone", env=simulated()))
    assert logged_steps(mlflow_client(shell.folder / "outputs"), run["mlflow_run"]) == [1, 2, 3, 4]


def test_the_cifar_sweep_matches_its_solitary_twins_after_a_kill(shell, cifar):
    words = *cifar, "train.epochs=5"
    done = killed_and_resumed(shell, ("-m", *words, "sweep.trials=6"), epochs=4)
    assert "as many at a time as fill 1 GPU(s)" in done.err
    (best,) = (trial for trial in done.json["trials"] if trial["run"] == done.json["best"])
    values = [f"{key}={value}" for key, value in best["params"].items()]
    assert_same_run(best, shell.ok(*words, *values, *ALONE, "output_dir=alone", env=simulated()))
    client = mlflow_client(shell.folder / "outputs")
    for trial in done.json["trials"]:
        assert logged_steps(client, trial["mlflow_run"]) == [ln["epoch"] for ln in history(trial)]


def test_a_trial_that_breaks_the_context_fails_alone(shell):
    words = "-m", *ON_RAY, "train.epochs=4", "cluster.max_restarts=0", "sweep.scheduler=asha"
    words += "sweep.asha.grace_epochs=2", "sweep.asha.reduction=10", "optim.lr=0"
    done = shell(*words, f"optim.weight_decay=0,{FATAL_DECAY},0.1", "--json", env=simulated())
    assert "A worker with 3 trials on its GPU was lost" in done.err
    first, fatal, last = done.json["trials"]
    assert fatal["status"] == "failed" and "device-side assert" in fatal["reason"]
    assert [(trial["status"], trial["epochs"]) for trial in (first, last)] == [("finished", 4)] * 2


def test_two_cards_each_get_a_worker_that_finds_its_own_width(shell):
    words = "-m", *ON_RAY, "seed=range(4)", "train.batch_size=2", "resources.cpus=1"
    done = shell(*words, "--json", env=simulated(lanes=0, gpus=2))
    assert "as many at a time as fill 2 GPU(s)" in done.err
    assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 4
