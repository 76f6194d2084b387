"""A sweep is measured against the settings that the user had, and `auto` starts from them."""

import re
import shlex
import sys

import numpy as np
import pytest

from orchestrator.sweeps.baseline import with_baseline
from orchestrator.sweeps.searchers import SEARCHERS, Curve, Observation, Search
from tests.support import QUICK
from tests.sweeps.test_searchers import RATE, first_new, space_of

SWEEP = ("-m", *QUICK, "data.limit=40", "train.epochs=5", "sweep.fuse=off")
RATES = "optim.lr=tag(log,interval(1e-5,1))"
AUTO = ("sweep.search=auto", "sweep.trials=4")

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.fixture
def slow(tmp_path):
    """Settings whose rate is too low."""
    (folder := tmp_path / "mine" / "rate").mkdir(parents=True)
    (folder / "slow.yaml").write_text("# @package _global_\noptim: {lr: 0.0000123456}\n")
    return ("--config-dir", str(folder.parent), "+rate=slow")


@pytest.mark.parametrize("scheduler", ["promote", "asha"])
def test_auto_trains_the_users_own_settings_first_and_in_full(cli, slow, scheduler):
    words = (RATES, *AUTO, f"sweep.scheduler={scheduler}", "sweep.first=[{optim.lr:0.1}]")
    sweep = cli.ok(*SWEEP, *slow, *words)
    own, guess = sweep["trials"][:2]
    assert (own["params"], own["epochs"]) == ({"optim.lr": 0.0000123456}, 5)
    assert guess["params"] == {"optim.lr": 0.1}
    assert sweep["baseline"] in sweep["ranking"][1:]
    assert sweep["baseline"]["runs"] == [own["run"]]
    assert f"(your own settings) is number {sweep['baseline']['rank']}, with" in sweep["verdict"]
    grown = cli.ok("resume", "last", "optim.momentum=0.1,0.2", "sweep.trials=5")
    assert (grown["baseline"]["runs"], len(grown["trials"])) == ([own["run"]], 5)


def test_the_baseline_of_a_grid_equals_the_run_without_a_sweep(cli):
    sweep = cli.ok(*SWEEP, "optim=adamw,sgd", "train.clip_norm=0.001,null")
    alone = cli.ok(*SWEEP[1:])
    assert sweep["baseline"]["params"] == {"optim": "sgd", "train.clip_norm": None}
    assert sweep["baseline"]["metrics"]["val_loss"] == alone["metrics"]["val_loss"]


@pytest.mark.parametrize("words", [["optim.lr=interval(0.5,0.6)"], [RATES, "sweep.baseline=false"]])
def test_there_is_none_outside_the_space_or_against_the_users_will(cli, slow, words):
    sweep = cli.ok(*SWEEP, *slow, *words, "sweep.search=auto", "sweep.trials=1")
    assert sweep["baseline"] is None
    assert sweep["trials"][0]["params"]["optim.lr"] != 0.0000123456


def test_auto_says_why_it_has_no_baseline_and_how_to_get_one(cli):
    words = (*SWEEP, "optim=sgd,adamw", "optim.weight_decay=tag(log,interval(1e-6,1))", *AUTO)
    said = " ".join(cli("check", *words).out.split())
    assert "no baseline, since your own optim.weight_decay=0 lies outside" in said
    (first,) = shlex.split(re.search(r"'sweep.first=.*'", said)[0])
    baseline = cli.ok(*words, first, "sweep.trials=1")["baseline"]
    assert baseline["params"] == {"optim": "sgd", "optim.weight_decay": 0}
    script = ("x=interval(0,1)", "y=1,2", "--metric", "loss=(.+)", "--", "echo", "{x}", "{y}")
    said = cli("check", "-m", *AUTO, "sweep.first={x:1}", *script).out
    assert "no baseline, since sweep.first gives no y" in said


def test_the_suggested_sweep_of_digits_starts_from_its_own_settings(cli):
    sweep = cli.ok(*SWEEP, "sweep.trials=1")
    assert sweep["baseline"]["runs"] == [sweep["trials"][0]["run"]]


def test_a_scripts_baseline_is_its_first_guess(cli):
    script = "import sys\nfor n in range(1, 5): print('loss', float(sys.argv[1]) + 1 / n)"
    words = ("-m", "x=interval(0,1)", *AUTO, "sweep.first=[{x:1}]", "--metric", r"loss=loss (\S+)")
    done = cli(*words, "--json", "--", sys.executable, "-c", script, "{x}")
    baseline = done.json["baseline"]
    assert (baseline["params"], baseline["epochs"]) == ({"x": 1}, 4)


@pytest.mark.parametrize(("sign", "least", "most"), [(1, 0.6, 1), (-1, 0, 0.45)])
def test_auto_draws_near_a_baseline_only_while_it_does_well(sign, least, most):
    search = Search(with_baseline(space_of([RATE]), {"x": 1e-3}), seed=0, baseline=0)
    searcher, point, distances = SEARCHERS.classes()["auto"](), {"x": 1e-3}, []
    for number in range(150):
        distances.append(abs(RATE.position(point["x"]) - 0.5))
        curve = Curve(number, [-sign * distances[-1]], length=50)
        search.observations.append(Observation(point, [curve]))
        point = first_new(searcher, search)
    # Of random draws, 0.4 lie so near.
    assert least < np.mean(np.less(distances, 0.2)) < most
