"""descent.py, dropped into a copy of the package as its one new file."""

import shutil
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture(autouse=True)
def package_with_descent(tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    for folder in ("orchestrator", "conf", "experiments"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(Path(__file__).with_name("descent.py"), copy / "orchestrator" / "trainables")
    (copy / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(copy))


def test_it_is_swept_pruned_and_resumed_without_pytorch(shell):
    words = ("-m", "launcher=local", "descent.rate=0.25,0.05,0.4", "sweep.scheduler=asha")
    sweep = shell.ok(*words)

    assert sweep["best_params"] == {"descent.rate": 0.4}
    assert [trial["epochs"] for trial in sweep["trials"]] == [4, 1, 4]
    assert sweep["trials"][0]["metrics"]["x"] == 0.5**4

    grown = shell.ok("resume", "last", "descent.rate=0.25,0.05,0.4,0.5")
    assert grown["best_params"] == {"descent.rate": 0.5}
    assert len(grown["trials"]) == 4


def test_it_runs_alone_and_is_refused_what_it_does_not_declare(shell):
    run = shell.ok("launcher=local", "descent.epochs=2")
    assert (run["status"], run["epochs"]) == ("finished", 2)

    assert "a descent, which has no model" in shell.refused("eval", "last")
    assert "Did you mean descent.rate?" in shell.refused("check", "descent.rat=1")
    sweep = ("check", "-m", "descent.rate=0.1,0.2")
    assert "a descent loads its own data" in shell.refused(*sweep, "sweep.folds=2")
    assert "only a descent itself" in shell.refused(*sweep, "sweep.scheduler=pbt")
