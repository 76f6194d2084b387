"""Runs the files and the commands of the how-to pages on own code, from outside the checkout."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import orchestrator
from tests.support import ROOT, assert_same_run, history, logged_steps, mlflow_client

PAGES = {"model": "own-model", "data": "own-data", "trainer": "own-training-loop"}
TUTORIALS = {name: (ROOT / f"docs/how-to/{page}.md").read_text() for name, page in PAGES.items()}
pytestmark = pytest.mark.usefixtures("without_charts")


def follow(cli, name):
    """On Ray, but for the resume, which saves starting a worker. Returns each command's result."""
    shutil.copytree(ROOT / "docs" / "tutorials" / name, ".", dirs_exist_ok=True)
    shown = re.findall(r"`([\w/.]+)`\n\n```\w+\n(.*?)```", TUTORIALS[name], re.DOTALL)
    assert len(shown) == 2
    assert all(Path(file).read_text() == text for file, text in shown)
    results = []
    for line in re.search(r"```sh\n(.*?)```", TUTORIALS[name], re.DOTALL)[1].splitlines():
        program, *words = shlex.split(line)
        if program == "python":
            runpy.run_path(*words)
        else:
            launcher = "launcher=local" if "resume" in words else "launcher=ray"
            results.append(cli.ok(*words, launcher, "resources.cpus=1"))
    return results


def uninterrupted(cli, experiment, *more):
    words = ("--config-dir", ".", "launcher=local", "resources.cpus=1", "train.epochs=5")
    return cli.ok(*words, f"+exp={experiment}", *more)


def test_own_module_loss_metric_optimiser_and_schedule(cli, shared_ray):
    _, resumed, sweep = follow(cli, "model")
    assert resumed["metrics"]["test_err1"] < 10
    assert 0.5 < resumed["metrics"]["test_confidence"] < 1
    assert [line["lr"] for line in history(resumed)] == pytest.approx(
        [3e-3 * 0.9**n for n in range(5)]
    )
    assert_same_run(resumed, uninterrupted(cli, "gated"))
    assert len({trial["metrics"]["val_loss"] for trial in sweep["trials"]}) == 4


def test_own_dataset(cli, shared_ray):
    _, resumed = follow(cli, "data")
    assert resumed["metrics"]["val_err1"] < 10
    assert_same_run(resumed, uninterrupted(cli, "waves", "data.workers=0"))


def test_own_training_function(cli, shared_ray):
    _, resumed, sweep = follow(cli, "trainer")
    assert resumed["metrics"]["distance"] < history(resumed)[0]["distance"]
    assert_same_run(resumed, uninterrupted(cli, "gan"))
    assert sweep["trials"][-1]["reason"] == "pruned by ASHA"
    assert orchestrator.load_state(sweep["dir"])["maker"]["0.weight"].shape == (16, 4)


def test_workers_need_only_the_output_folder_and_are_never_stale(cli, shared_ray):
    """The API in a running Ray, twice. The user's folder goes before a worker starts."""
    for value in (1, 2):
        Path("gone").mkdir()
        Path("gone/helper.py").write_text(f"VALUE = {value}")
        Path("gone/job.py").write_text(
            "def run(config, context):\n  import helper\n  return {'val_loss': helper.VALUE}"
        )
        result = orchestrator.train(
            "trainer._target_=job.run",
            "resources.cpus=1",
            config_dir="gone",
            listener=lambda event: shutil.rmtree("gone", ignore_errors=True),
        )
        assert result.metrics["val_loss"] == value


def test_init_writes_a_project_that_learns_and_overwrites_nothing(tracked_cli, monkeypatch):
    printed = tracked_cli("init", "new").out
    assert "already there" in tracked_cli.refused("init", "new")
    monkeypatch.chdir("new")
    words = shlex.split(printed.splitlines()[-2].rpartition("orchestrator")[2])
    run = tracked_cli.ok(
        *words, "launcher=local", "resources.cpus=1", "train.epochs=3", "train.log_every=50"
    )
    assert run["metrics"]["val_err1"] < 20
    client = mlflow_client(Path("outputs").absolute())
    assert logged_steps(client, run["mlflow_run"], "step_grad_norm") == [50, 100]
    assert logged_steps(client, run["mlflow_run"], "train_loss") == [1, 2, 3]
