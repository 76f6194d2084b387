"""Names, `show`, `tag`, `runs --where` and `--watch`, the Python API, and Tab in a shell."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import orchestrator
from tests.cli.verbs.made_up import FALLING
from tests.support import QUICK, wait_until

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def ids(listed):
    return [item.get("run") or item["sweep"] for item in listed]


def test_a_name_means_the_newest_run_or_sweep_with_it(cli):
    cli.ok(*QUICK, "name=base line")
    newer = cli.ok(*QUICK, "name=base line", "optim.lr=0.01")
    sweep = cli.ok("-m", *FALLING, "name=rates", "optim.lr=0.1,1")

    assert cli.ok("eval", "base line")["metrics"]["val_loss"] == newer["metrics"]["val_loss"]
    assert cli.ok("show", "base line")["run"] == newer["run"]
    for name in ("rates", "sweep-rates", sweep["name"]):
        assert cli.ok("runs", name)["sweep"] == orchestrator.find(name).sweep == sweep["sweep"]
    assert cli.ok("show", sweep["best"])["params"] == {"optim.lr": 0.1}
    assert "Did you mean rates?" in cli.refused("show", "ratse")
    assert newer["run"] in cli.refused("show", newer["checkpoints"]["best"])
    with pytest.raises(orchestrator.BadInput, match="id or name"):
        orchestrator.find("nothing")


def test_show_has_all_that_is_known_and_every_imported_package(cli, tmp_path):
    module = tmp_path / "made_up.py"
    module.write_text(module.read_text() + "import sortedcontainers\n")
    run = cli.ok(*FALLING, "optim.lr=0.1")

    shown, text = cli.ok("show", "last"), cli("show", "last").out

    assert run.items() <= shown.items()
    assert [line["val_loss"] for line in shown["history"]] == pytest.approx([1.09, 0.59, 0.4233333])
    assert shown["code"]["modules"] == ["made_up"]
    for package in ("sortedcontainers", "torch", "PyYAML"):
        assert f"{package}=={version(package)}" in text
    assert version("ruff") and "ruff" not in shown["packages"], "installed, but never imported"
    assert all(part in text for part in ("optim.lr=0.1", run["checkpoints"]["best"], "-1.09 ▁"))


def test_show_of_a_failed_run_has_its_traceback(cli):
    assert cli(*FALLING, "trainer.pause=soon").status == 1
    assert "time.sleep(" in cli("show", "last").out


def test_where_and_tags_select_runs_and_trials(cli):
    good, bad = (cli.ok(*FALLING, f"optim.lr={lr}", "tags=[v1,2024]")["run"] for lr in (0.1, 10))
    sweep = cli.ok("-m", *FALLING, "optim.lr=0.01,1000", "tags=v2")
    finished, diverged = ids(sweep["trials"])
    assert cli.ok("tag", bad, "redo", "v1")["tags"] == ["v1", "2024", "redo"]
    cli.ok("tag", diverged, "redo")

    def found(*words):
        listed = cli.ok("runs", *words)
        return ids(listed if isinstance(listed, list) else listed["trials"])

    assert found("--where", "val_loss<1") == [good]
    assert found("--where", "val_loss > 1 and optim.lr<=0.1") == [sweep["sweep"]]
    assert found("--where", "optim.name=sgd", "--where", "optim.lr=1e1") == [bad]
    assert found("last", "--where", "status!=diverged") == [finished]
    assert found("--tag", "2024") == [bad, good]
    assert found("--tag", "redo") == [diverged, bad]
    assert [run.run for run in orchestrator.runs(where="val_loss<1", tag="v1")] == [good]
    assert cli.ok("tag", bad, "v1", "--remove")["tags"] == ["2024", "redo"]
    assert "None of the 3 matches" in cli("runs", "--where", "val_loss<0").out

    assert "Did you mean val_loss?" in cli.refused("runs", "--where", "val_los<1")
    assert "no condition" in cli.refused("runs", "--where", "val_loss")
    assert "not a number" in cli.refused("runs", "--where", "val_loss<low")
    assert "one word" in cli.refused("tag", good, "two words")
    assert "no tag 'v3'" in cli.refused("tag", good, "v3", "--remove")


def test_a_large_sweeps_summary_is_kept_only_until_a_file_changes(cli, monkeypatch):
    monkeypatch.setattr("orchestrator.api.summaries._FEWEST_TRIALS_KEPT", 2)
    sweep = cli.ok("-m", *FALLING, "optim.lr=0.1,1")
    with monkeypatch.context() as unread:
        unread.setattr("orchestrator.api.summaries.result_of", None)
        assert cli.ok("runs") == [sweep]

    best = sweep["best"]
    cli.ok("resume", best, "train.epochs=4")
    cli.ok("tag", best, "longer")

    listed = cli.ok("runs", "last")["trials"][0]
    assert (listed["epochs"], listed["tags"]) == (4, ["longer"])


def test_watch_shows_a_run_that_begins_later(cli, shell):
    watcher = shell.start("runs", "--watch")
    output = shell.log_of(watcher).with_suffix(".out")
    wait_until(lambda: "No runs" in output.read_text(), watcher)
    run = cli.ok(*FALLING)
    wait_until(lambda: "finished" in output.read_text().partition(run["run"])[2], watcher)
    watcher.send_signal(signal.SIGTERM)
    assert shell.finish(watcher).status == 128 + signal.SIGTERM


def test_listing_imports_nothing_heavy(cli):
    cli.ok("-m", *FALLING, "optim.lr=0.1,1")
    code = (
        "import sys, orchestrator; from orchestrator.cli.main import main\n"
        "assert orchestrator.runs() and main(['runs']) == main(['show', 'last']) == 0\n"
        "assert not {'torch', 'ray', 'mlflow', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_bash_completes_verbs_flags_runs_and_keys(cli, tmp_path):
    cli.ok(*FALLING, "name=baseline")
    program = tmp_path / "orchestrator"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m orchestrator "$@"\n')
    program.chmod(0o755)
    Path("completion.sh").write_text(cli("completion", "bash").out)
    script = """
        source completion.sh
        for COMP_LINE in "$@"; do
            COMP_POINT=${#COMP_LINE}
            _python_argcomplete orchestrator
            echo ${COMPREPLY[@]}
        done
    """
    lines = ["sho", "show base", "runs --wh", "optim.mom", "+exp=dig"]
    done = subprocess.run(
        ["bash", "-c", script, "bash", *(f"orchestrator {line}" for line in lines)],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    completed = [line.split() for line in done.stdout.splitlines()]
    assert completed[:4] == [["show"], ["baseline"], ["--where"], ["optim.momentum="]]
    assert completed[4] in (["digits"], ["+exp=digits"])
    assert "bash|zsh|fish" in cli.refused("completion", "cmd")
