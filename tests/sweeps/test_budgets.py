"""sweep.budget_epochs, sweep.max_minutes and sweep.scheduler=promote, on real training."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.store.runs import Outcome, RunFolder
from orchestrator.sweeps.plan import OUT_OF_TIME, SweepPlan
from tests.support import QUICK, assert_same_run, write_experiment

SMALL = (*QUICK, "data.limit=40", "model.layers.1.nop=4")
SWEEP = ("-m", *SMALL, "optim.lr=tag(log,interval(1e-4,0.3))")

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def epochs(sweep):
    return [trial["epochs"] for trial in sweep["trials"]]


def best(sweep):
    return next(trial for trial in sweep["trials"] if trial["run"] == sweep["best"])


@pytest.mark.parametrize("fuse", ["auto", "off"])
def test_a_budget_starts_only_what_it_can_finish_and_lifts_the_default_limit(cli, fuse):
    sweep = cli.ok(*SWEEP, "train.epochs=2", "sweep.budget_epochs=45", f"sweep.fuse={fuse}")
    assert epochs(sweep) == [2] * 22
    assert epochs(cli.ok("resume", "last", "sweep.budget_epochs=48")) == [2] * 24


@pytest.mark.parametrize("fuse", ["auto", "off"])
@pytest.mark.parametrize("scheduler", ["asha", "promote", "pbt"])
def test_no_scheduler_overspends_and_the_winner_trains_in_full(cli, scheduler, fuse):
    words = ("train.epochs=6", f"sweep.scheduler={scheduler}", f"sweep.fuse={fuse}")
    sweep = cli.ok(*SWEEP, *words, "sweep.budget_epochs=25")
    assert 25 - 6 < sum(epochs(sweep)) <= 25
    assert best(sweep)["status"] == "finished"


def test_seeds_and_confirmations_are_paid_from_the_budget(cli):
    words = ("sweep.seeds=2", "sweep.confirm=1", "sweep.confirm_seeds=2")
    assert epochs(cli.ok(*SWEEP, *words, "sweep.budget_epochs=20")) == [3] * 6
    assert "takes 12" in cli.refused(*SWEEP, *words, "sweep.budget_epochs=11")


def test_a_time_limit_finishes_trials_in_place_of_starting_a_wide_stack(cli, monkeypatch):
    seconds = [0.0]
    ticks = itertools.count(1)

    def one_epoch_later():
        seconds[0] = float(next(ticks))
        return seconds[0]

    clock = SimpleNamespace(time=one_epoch_later, monotonic=lambda: seconds[0])
    monkeypatch.setattr("orchestrator.run.recorder.time", clock)
    driver = SimpleNamespace(time=clock.monotonic, monotonic=clock.monotonic)
    monkeypatch.setattr("orchestrator.sweeps.plan.time", driver)
    sweep = cli.ok(*SWEEP, "train.epochs=5", "sweep.max_minutes=1")
    statuses = [trial["status"] for trial in sweep["trials"]]
    assert sweep["fusion"]["width"] == 32
    assert statuses.count("finished") >= max(8, len(statuses) - 1)


def test_the_scheduler_knows_the_seconds_of_each_trial_and_the_time_left(cli, monkeypatch):
    studies = []
    monkeypatch.setattr(SweepPlan, "save_clock", lambda plan: studies.append(plan._study))
    words = ("train.epochs=6", "sweep.search=auto", "sweep.trials=4", "sweep.max_minutes=9")
    trials = cli.ok(*SWEEP, *words, "sweep.fuse=off")["trials"]
    histories = [RunFolder(Path(trial["dir"])).history() for trial in trials]
    recorded = [sum(line["epoch_seconds"] for line in lines) for lines in histories]
    assert [curve.seconds for curve in studies[-1].trial_of] == pytest.approx(recorded)
    assert studies[-1].search.is_timed and 0 < studies[-1].clock.seconds_left < 9 * 60


def test_a_promoted_trial_equals_one_that_never_paused(cli):
    words = ("train.epochs=6", "sweep.scheduler=promote", "sweep.fuse=off")
    sweep = cli.ok(*SWEEP, *words, "sweep.trials=9")
    assert sorted(set(epochs(sweep))) in ([1, 3, 6], [1, 6])
    winner = best(sweep)
    alone = cli.ok(*SMALL, "train.epochs=6", f"optim.lr={winner['params']['optim.lr']}")
    assert_same_run(winner, alone)
    assert winner["metrics"]["test_loss"] == alone["metrics"]["test_loss"]


def test_a_larger_budget_takes_up_the_trials_that_were_left_paused(cli):
    space = ("optim.lr=0.001,0.003,0.01,0.03,0.1", "sweep.scheduler=promote", "train.epochs=6")
    short = cli.ok("-m", *SMALL, *space, "sweep.budget_epochs=14")
    assert len(short["trials"]) == 5
    assert epochs(cli.ok("resume", "last", "sweep.budget_epochs=30")) == [6] * 5


def test_a_trial_that_cannot_pause_is_stopped_instead(cli, tmp_path):
    words = write_experiment(tmp_path, "stateless", "trainer: {_target_: stateless.train, x: 0}")
    (tmp_path / "configs" / "stateless.py").write_text(
        "def train(config, context):\n"
        "    x = config['trainer']['x']\n"
        "    for epoch in range(1, 7):\n"
        "        open('log', 'a').write(f'{x} {epoch}\\n')\n"
        "        context.report({'val_loss': x + 1 / epoch})\n"
    )
    space = ("trainer.x=2,3,4,1", "train.epochs=6", "sweep.scheduler=promote")
    sweep = cli.ok("-m", *words, "launcher=local", *space)
    assert epochs(sweep) == [6, 1, 1, 6]
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) == len(set(lines))


def test_a_later_confirmation_gets_room_in_the_budget_or_is_refused(cli):
    sweep = cli.ok(*SWEEP, "train.epochs=2", "sweep.budget_epochs=7")
    assert "sweep.budget_epochs=18 sweep.confirm=2" in sweep["verdict"]
    assert "Add sweep.budget_epochs=18" in cli.refused("resume", "last", "sweep.confirm=2")
    assert epochs(cli.ok("resume", "last", "sweep.budget_epochs=18", "sweep.confirm=2")) == [2] * 9


def test_fresh_seeds_that_were_cut_short_decide_nothing(cli):
    words = ("-m", *SMALL, "train.epochs=3", "optim.lr=0.1,0.01", "sweep.fuse=off")
    searched = cli.ok(*words)
    confirmed = cli.ok("resume", "last", "sweep.confirm=2")
    leaders = [t for t in confirmed["trials"][2:] if t["params"] == searched["best_params"]]
    for trial in leaders:
        stopped = Outcome(
            status="stopped", time=0, reason=OUT_OF_TIME.reason, cause=OUT_OF_TIME.cause
        )
        Path(trial["dir"], Outcome.FILE).unlink()
        stopped.after(RunFolder(Path(trial["dir"])).history()).write(Path(trial["dir"]))

    sweep = cli.ok("runs", "last")

    assert len(leaders) == 3
    assert sweep["best_params"] == searched["best_params"]
    assert (sweep["score"], sweep["ranking"][0]["confirmed"]) == (searched["score"], None)
