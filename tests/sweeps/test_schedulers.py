"""What every registered scheduler must do, and that a new one is one file."""

import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.sweep import AshaConfig, SweepConfig
from orchestrator.sweeps import schedulers, searchers
from orchestrator.sweeps.schedulers import SCHEDULERS
from orchestrator.sweeps.schedulers.asha import Asha
from orchestrator.sweeps.searchers import SEARCHERS, Curve
from tests.support import QUICK, history

SWEEP = ("-m", *QUICK, "data.limit=40", "model.layers.1.nop=4", "train.epochs=4")
SEARCHER = """
from orchestrator.sweeps.searchers import SEARCHERS, Searcher

@SEARCHERS.register("backwards")
class Backwards(Searcher):
    def propose(self, search):
        return reversed(search.space.grid())
"""
SCHEDULER = """
from orchestrator.sweeps.schedulers import SCHEDULERS, Scheduler

@SCHEDULERS.register("staircase")
class Staircase(Scheduler):
    STOPS = True

    def stops(self, curve, epoch):
        return "its step is over" if epoch > curve.number else None
"""

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.mark.parametrize("name", SCHEDULERS.classes())
@pytest.mark.parametrize("fuse", ["auto", "off"])
def test_every_trial_ends_and_a_sound_one_trains_in_full(cli, name, fuse):
    words = ("optim.lr=1e30,0.0001,0.01,0.1,0.03", f"sweep.scheduler={name}", f"sweep.fuse={fuse}")
    sweep = cli.ok(*SWEEP, *words, *(["sweep.pbt.resample=0"] if name == "pbt" else []))
    statuses = [trial["status"] for trial in sweep["trials"]]
    assert (sweep["status"], statuses[0], len(statuses)) == ("finished", "diverged", 5)
    assert {"finished"} <= set(statuses[1:]) <= {"finished", "stopped"}
    for trial in sweep["trials"][1:]:
        assert [line["epoch"] for line in history(trial)] == list(range(1, trial["epochs"] + 1))
        assert "test_loss" in trial["metrics"]
    assert cli.ok("resume", "last")["trials"] == sweep["trials"]


def test_a_searcher_and_a_scheduler_are_one_file_each(cli, tmp_path, monkeypatch):
    for package, registry, text in (
        (searchers, SEARCHERS, SEARCHER),
        (schedulers, SCHEDULERS, SCHEDULER),
    ):
        (folder := tmp_path / package.__name__).mkdir()
        (folder / "added.py").write_text(text)
        monkeypatch.setattr(registry, "_classes", dict(registry.classes()))
        monkeypatch.setattr(registry, "_discovered", False)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    words = ("optim.lr=0.1,0.2,0.3", "sweep.search=backwards", "sweep.scheduler=staircase")
    trials = cli.ok(*SWEEP, *words)["trials"]
    del sys.modules[f"{searchers.__name__}.added"], sys.modules[f"{schedulers.__name__}.added"]
    assert {t["params"]["optim.lr"]: t["epochs"] for t in trials} == {0.3: 1, 0.2: 2, 0.1: 3}


def test_an_unknown_name_is_refused_with_the_nearest(cli):
    assert "Did you mean 'tpe'?" in cli.refused(*SWEEP, "seed=1,2", "sweep.search=tpee")
    assert "Did you mean 'asha'?" in cli.refused(*SWEEP, "seed=1,2", "sweep.scheduler=ahsa")


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=9, max_size=9), max_size=12),
    st.integers(1, 3),
    st.integers(2, 4),
)
def test_asha_stops_the_trials_that_ray_tunes_would(curves, grace, reduction):
    from ray.tune.schedulers import ASHAScheduler

    settings = SweepConfig(asha=AshaConfig(grace_epochs=grace, reduction=reduction))
    answers = {"untrained_reports": lambda curve: 0, "is_baseline": lambda curve: False}
    ours = Asha(SimpleNamespace(settings=settings, **answers))
    theirs = ASHAScheduler("epoch", "score", "max", 1000, grace, reduction, stop_last_trials=False)
    for number, scores in enumerate(curves):
        curve, trial = Curve(number, scores), SimpleNamespace(trial_id=number)
        theirs.on_trial_add(None, trial)
        for epoch in range(1, 10):
            result = {"epoch": epoch, "score": max(scores[:epoch])}
            stopped = theirs.on_trial_result(None, trial, result) == theirs.STOP
            assert bool(ours.stops(curve, epoch)) == stopped
            if stopped:
                break
