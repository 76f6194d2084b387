"""A sweep that starts from what is known: sweep.first, sweep.warm_start, and a changed space."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from orchestrator.config.space import Dimension
from orchestrator.sweeps.growth import _widened
from tests.support import QUICK, assert_same_run

SWEEP = ("-m", *QUICK, "data.limit=40", "model.layers.1.nop=4", "sweep.fuse=off")
RATES = "optim.lr=tag(log,interval(1e-4,0.3))"

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def values(sweep, *keys):
    return [tuple(trial["params"][key] for key in keys) for trial in sweep["trials"]]


def reused(sweep):
    records = (json.loads(Path(t["dir"], "run.json").read_text()) for t in sweep["trials"])
    return [bool(record["trial"].get("reused")) for record in records]


def test_the_users_guesses_come_first_and_once(cli):
    guesses = "sweep.first=[{optim.lr:0.05},{optim:{lr:0.5}},{optim.lr:0.05}]"
    done = cli(*SWEEP, RATES, guesses, "sweep.trials=3", "--json")
    assert values(done.json, "optim.lr")[:2] == [(0.05,), (0.5,)]
    assert "optim.lr=0.5 lies outside" in done.err
    assert len(set(values(cli.ok("resume", "last", "sweep.trials=4"), "optim.lr"))) == 4
    assert "Did you mean 'optim.lr'" in cli.refused(*SWEEP, RATES, "sweep.first=[{optim.lrr:1}]")
    assert "optim.lr=-1" in cli.refused(*SWEEP, RATES, "sweep.first=[{optim.lr:-1}]")


def test_a_grid_grows_by_values_and_by_keys_and_keeps_its_results(cli):
    before = cli.ok(*SWEEP, "optim.lr=0.001,0.01")
    command = before["verdict"].partition("To search on: orchestrator ")[2]
    wider = cli.ok(*shlex.split(command))
    assert wider["trials"][:2] == before["trials"]
    assert values(wider, "optim.lr") == [(0.001,), (0.01,), (0.1,)]
    grown = cli.ok("resume", "last", "optim.lr=0.01,0.1", "optim.momentum=0.9,0")
    assert values(grown, "optim.lr", "optim.momentum") == [
        *((rate, 0.9) for rate in (0.001, 0.01, 0.1)),
        *((rate, 0) for rate in (0.01, 0.1)),
    ]
    assert cli.ok("resume", "last")["trials"] == grown["trials"]


def test_a_range_moves_and_a_bad_change_changes_nothing(cli):
    before = cli.ok(*SWEEP, "optim.lr=0.001,0.01")
    for words, expected in (
        (["optim.lr=interval(0.1,0.2)"], "no grid"),
        (["optim.lr=interval(0.1,0.2)", "sweep.search=random"], "would never end"),
        (["optim.lr=-1,1"], "optim.lr=-1"),
        (["optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["optim=sgd,adamw"], "sweep.warm_start"),
        (["launcher=ray,local"], "cannot be swept"),
    ):
        assert expected in cli.refused("resume", "last", *words)
    assert cli.ok("resume", "last") == before
    words = ("optim.lr=interval(0.1,0.2)", "sweep.search=random", "sweep.trials=4")
    assert all(0.1 <= r <= 0.2 for (r,) in values(cli.ok("resume", "last", *words), "optim.lr")[2:])
    assert "no new trial fits sweep.trials=4" in cli("resume", "last", RATES, "--json").err


@pytest.mark.parametrize(
    ("fields", "best", "expected"),
    [
        ({"low": 1e-4, "high": 1e-2, "log": True}, 9e-3, "tag(log, interval(0.0001, 0.1))"),
        ({"low": 1e-4, "high": 1e-2, "log": True}, 1e-3, None),
        ({"low": 0.5, "high": 0.9}, 0.89, "interval(0.5, 0.95)"),
        ({"low": 0.0, "high": 0.5}, 0.01, None),
        ({"choices": [32, 64, 128]}, 128, "choice(32, 64, 128, 256)"),
        ({"choices": [1, 2, 3]}, 1, None),
        ({"choices": ["a", "b"]}, "a", None),
    ],
)
def test_only_an_edge_with_room_beyond_it_is_widened(fields, best, expected):
    wider = _widened(Dimension(key="x", **fields), best)
    assert (wider and wider.describe()) == expected


def test_a_twin_is_taken_over_only_with_the_same_config_data_and_seed(cli):
    earlier = cli.ok(*SWEEP, "optim.lr=0.01,0.1")
    warm = f"sweep.warm_start={earlier['sweep']}"
    for change in ("seed=2", "data.limit=41", "train.epochs=2"):
        assert reused(cli.ok(*SWEEP, "optim.lr=0.01,0.1", warm, change)) == [False, False]
    later = cli.ok(*SWEEP, "optim.lr=0.1,0.2", warm, "sweep.budget_epochs=3")
    assert reused(later) == [True, False]
    assert_same_run(later["trials"][0], earlier["trials"][1])
    shutil.rmtree(earlier["dir"])
    assert [
        t["epochs"]
        for t in cli.ok("resume", "last", "train.epochs=4", "sweep.budget_epochs=9")["trials"]
    ] == [4, 4]


def test_a_search_starts_from_the_leaders_of_a_sweep_with_another_space(cli):
    earlier = cli.ok(*SWEEP, "optim.lr=0.0001,0.1", "optim.momentum=0.9,0.5", "data.limit=60")
    words = (*SWEEP, "optim.lr=interval(0.00001,0.05)", "train.batch_size=8,16", "sweep.trials=2")
    later = cli.ok(*words, f"sweep.warm_start=[{earlier['sweep']}]")
    assert values(later, "optim.lr")[0] == (0.05,)
    assert "sweep.warm_start" in cli.refused(*words, "sweep.warm_start=nosuch")
    assert "not a sweep" in cli.refused(*words, f"sweep.warm_start={earlier['best']}")
