"""Several objectives, requirements, and the user's own searcher."""

import pytest

from orchestrator.config.objective import Objective
from tests.support import QUICK, write_experiment

SWEEP = ("-m", *QUICK, "data.limit=100", "sweep.fuse=off")
RATES = "optim.lr=tag(log,interval(1e-4,0.3))"
LADDER = """
class Ladder:
    def __init__(self, step):
        self.step = step

    def propose(self, search):
        best = max(search.observations, key=lambda seen: seen.score, default=None)
        yield {"optim.lr": best.params["optim.lr"] * self.step if best else 0.001}
"""

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def by_run(sweep):
    return {trial["run"]: trial for trial in sweep["trials"]}


@pytest.mark.parametrize("metrics", ["[val_loss,parameters]", "[parameters,val_loss]"])
def test_the_front_holds_the_trials_that_no_other_beats_in_everything(cli, metrics):
    space = ("model.layers.1.nop=4,16,64", "optim.lr=0.001,0.1")
    sweep = cli.ok(*SWEEP, *space, f"objective.metric={metrics}")
    costs = {
        run: (t["metrics"]["val_loss"], t["metrics"]["parameters"])
        for run, t in by_run(sweep).items()
    }
    beaten = {
        run
        for run, own in costs.items()
        if any(
            other != own and other[0] <= own[0] and other[1] <= own[1] for other in costs.values()
        )
    }
    assert beaten
    assert set(sweep["pareto"]) == costs.keys() - beaten
    assert sweep["best"] == sweep["pareto"][0]
    assert {trial["best_epoch"] for trial in sweep["trials"]} == {3}


def test_a_trial_that_breaks_a_requirement_cannot_win(cli):
    words = (*SWEEP, "model.layers.1.nop=8,256", "optim.lr=0.1")
    for written in ("['parameters<2000']", "[parameters<=2000,val_loss<9]", "parameters<2e3"):
        sweep = cli.ok(*words, f"objective.require={written}")
        small, large = sweep["trials"]
        assert large["metrics"]["val_loss"] < small["metrics"]["val_loss"]
        assert sweep["best"] == small["run"]
    nobody = cli(*words, "objective.require=['parameters<5']", "--json")
    assert (nobody.status, nobody.json["best"]) == (1, None)
    assert "No configuration meets" in nobody.json["verdict"]


def test_a_search_spends_nothing_on_models_that_are_too_large(cli):
    space = ("model.layers.1.nop=int(interval(4,100))", "sweep.trials=4", "train.epochs=1")
    sweep = cli.ok(*SWEEP, *space, "objective.require=['parameters<2000']")
    assert [trial["metrics"]["parameters"] < 2000 for trial in sweep["trials"]] == [True] * 4


def test_several_objectives_are_stored_as_they_were_written():
    written = {"metric": ["a", "b"], "mode": ["min", "max"], "require": ["c>=1"]}
    objective = Objective.parse(written)
    assert objective.to_tree() == written
    assert [(part.metric, part.sign) for part in objective.each] == [("a", -1), ("b", 1)]
    assert objective.unmet({"c": None}) == objective.unmet({"c": 0.9}) == ["c>=1"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["objective.require=['paramters<5']"], "Did you mean 'parameters'"),
        (["objective.require=['small']"], "is no requirement"),
        (["objective.require=['test_loss<1']"], "test data never chooses"),
        (["objective.metric=[val_loss,test_loss]"], "test data never chooses"),
        (["objective.metric=[]"], "different metrics"),
        (["objective.metric=[val_loss,lr]", "objective.mode=[min]"], "one for each"),
        (["objective.metric=[val_loss,parameters]", "sweep.scheduler=pbt"], "no single best"),
        (["sweep.folds=3", "sweep.scheduler=asha"], "sweep.scheduler=promote"),
        (["sweep.search={_target_:collections.Counter}"], "neither an Optuna sampler"),
    ],
)
def test_what_cannot_work_is_refused(cli, words, expected):
    assert expected in cli.refused(*SWEEP, RATES, *words)


@pytest.mark.parametrize(
    "sampler", ["RandomSampler", "TPESampler,n_startup_trials:2", "QMCSampler"]
)
def test_an_optuna_sampler_resumes_to_the_same_trials(cli, sampler):
    words = (
        *SWEEP,
        RATES,
        "train.epochs=1",
        f"sweep.search={{_target_:optuna.samplers.{sampler}}}",
    )
    cli.ok(*words, "sweep.trials=3")
    extended, whole = cli.ok("resume", "last", "sweep.trials=5"), cli.ok(*words, "sweep.trials=5")
    assert [t["params"] for t in extended["trials"]] == [t["params"] for t in whole["trials"]]


def test_the_users_own_class_proposes_also_after_its_file_is_gone(cli, tmp_path):
    text = "defaults: [digits]\nsweep: {search: {_target_: ladder.Ladder, step: 2}}"
    words = write_experiment(tmp_path, "own", text)
    (module := tmp_path / "configs" / "ladder.py").write_text(LADDER)
    cli.ok("-m", *words, *SWEEP[2:], RATES, "sweep.trials=2")
    module.unlink()
    sweep = cli.ok("resume", "last", "sweep.trials=3")
    assert [trial["params"]["optim.lr"] for trial in sweep["trials"]] == [0.001, 0.002, 0.004]
