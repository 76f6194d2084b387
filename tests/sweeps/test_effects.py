"""A sweep goes the right way, and says so when a swept key changes nothing."""

from pathlib import Path

import pytest

import orchestrator
from orchestrator.errors import BadInput
from tests.support import QUICK, write_experiment

pytestmark = pytest.mark.usefixtures("without_charts")
HERE = ("launcher=local", "resources.cpus=1")


@pytest.fixture
def function(cli, tmp_path):
    """Its objective is 100 times `vars.width`."""
    Path("reads_vars.py").write_text(
        "def train(config, context):\n"
        "    return {config['objective']['metric']: 100 * config['vars']['width']}\n"
    )
    text = "vars: {width: 1, unread: 1}\ntrainer: {_target_: reads_vars.train}\ntrain: {epochs: 1}"
    return ("-m", *write_experiment(tmp_path, "mine", text), *HERE)


def winner(sweep):
    return next(trial["params"] for trial in sweep["trials"] if trial["run"] == sweep["best"])


def test_a_function_gets_every_point_of_vars_and_the_lowest_perplexity_wins(cli, function):
    sweep = cli.ok(*function, "vars.width=2,1,4", "objective.metric=val_ppl")
    assert (len(sweep["trials"]), winner(sweep)) == (3, {"vars.width": 1})
    assert "WARNING" not in sweep["verdict"]


def test_an_unknown_name_is_refused_until_its_mode_is_given(cli, function):
    words = (*function, "vars.width=1,2", "objective.metric=wobble")
    assert "objective.mode=min" in cli.refused(*words)
    assert winner(cli.ok(*words, "objective.mode=min")) == {"vars.width": 1}


def test_a_key_that_a_function_never_reads_is_named_afterwards(cli, function):
    sweep = cli.ok(*function, "vars.width=1,2", "vars.unread=1,2", "objective.metric=val_loss")
    assert "vars.unread changed nothing" in sweep["verdict"]
    assert "vars.width" not in sweep["verdict"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [("1,2,3", "4 of 6 points equal another"), ("interval(0,1)", "")],
)
def test_a_variable_that_nothing_refers_to_is_named_beforehand(cli, values, expected):
    used = ("+vars.rate=0.1,0.2", "optim.lr=${vars.rate}")
    said = cli("check", "-m", *QUICK, *used, f"+vars.idle={values}").out
    assert expected in said
    assert "Sweeping vars.idle has no effect" in said
    assert "no effect" not in cli("check", "-m", *QUICK, *used).out


@pytest.mark.parametrize(
    "words",
    [
        "sweep.seeds=1000000000",
        "sweep.confirm=2 sweep.confirm_seeds=1000000000",
        "sweep.scheduler=pbt sweep.search=random sweep.trials=1000000000",
        "sweep.seeds=1000 sweep.folds=1000",
        "resources.workers=1000000000",
    ],
)
def test_what_would_be_made_all_at_once_has_a_limit(cli, words):
    message = cli.refused("check", "-m", *QUICK, "optim.lr=0.1,0.2", *words.split())
    assert words.split()[-1].partition("=")[0] in message
    assert "100000" in message.replace(",", "")


def test_a_range_from_python_has_the_same_limit():
    with pytest.raises(BadInput, match="more than 100,000 values"):
        orchestrator.sweep("+exp=digits", space={"seed": range(10**12)})
