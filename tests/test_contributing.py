"""The examples of docs/contributing.md, each dropped into a copy of the package as one file."""

import re
import shutil

import pytest

from tests.support import ROOT

EXAMPLE = re.compile(r"`(orchestrator/[\w/]+\.py)`[^`]*`[^`]+`[^`]*```python\n(.*?)```", re.DOTALL)


def copy_with(wanted, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    for folder in ("orchestrator", "conf", "experiments"):
        shutil.copytree(ROOT / folder, copy / folder)
    examples = EXAMPLE.findall((ROOT / "docs" / "contributing.md").read_text())
    assert len(examples) == 6
    for path, code in examples:
        if path.startswith(wanted):
            (copy / path).write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(copy))
    return copy


@pytest.fixture
def only_the_trainable(tmp_path, monkeypatch):
    copy = copy_with("orchestrator/trainables/", tmp_path, monkeypatch)
    (copy / "torch.py").write_text("raise SystemExit('PyTorch was imported')")


def test_each_addition_is_one_file(shell, tmp_path, monkeypatch):
    copy_with("orchestrator/", tmp_path, monkeypatch)
    sweep = shell.ok(
        *("-m", "launcher=local", "resources.cpus=1", "train.epochs=4", "data.name=rings"),
        "model.layers=[{type:fc,nop:16},{type:soft_shrink},{type:fc,nop:auto}]",
        *("optim.lr=0,0.1", "optim.momentum=0.5,0.9"),
        *("sweep.search=climb", "sweep.trials=3", "sweep.scheduler=stalled"),
    )
    assert len(sweep["trials"]) == 3
    still = [trial for trial in sweep["trials"] if trial["params"]["optim.lr"] == 0]
    assert {(t["epochs"], t["reason"]) for t in still} == {(2, "pruned, since it stalled")}
    assert shell.ok("where", sweep["sweep"]) == {"dir": sweep["dir"]}


@pytest.mark.usefixtures("only_the_trainable")
def test_a_trainable_is_swept_pruned_and_resumed_without_pytorch(shell):
    words = ("-m", "launcher=local", "descent.rate=0.25,0.05,0.4", "sweep.scheduler=asha")
    sweep = shell.ok(*words)

    assert sweep["best_params"] == {"descent.rate": 0.4}
    assert [trial["epochs"] for trial in sweep["trials"]] == [4, 1, 4]
    assert sweep["trials"][0]["metrics"]["x"] == 0.5**4

    grown = shell.ok("resume", "last", "descent.rate=0.25,0.05,0.4,0.5")
    assert grown["best_params"] == {"descent.rate": 0.5}
    assert len(grown["trials"]) == 4


@pytest.mark.usefixtures("only_the_trainable")
def test_a_trainable_runs_alone_and_is_refused_what_it_does_not_declare(shell):
    run = shell.ok("launcher=local", "descent.epochs=2")
    assert (run["status"], run["epochs"]) == ("finished", 2)

    assert "a descent, which has no model" in shell.refused("eval", "last")
    assert "Did you mean descent.rate?" in shell.refused("check", "descent.rat=1")
    sweep = ("check", "-m", "descent.rate=0.1,0.2")
    assert "a descent loads its own data" in shell.refused(*sweep, "sweep.folds=2")
    assert "only a descent itself" in shell.refused(*sweep, "sweep.scheduler=pbt")
