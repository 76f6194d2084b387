import csv
import gc
import io
import json
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from orchestrator.training.trainer import Trainer
from tests.support import QUICK, assert_same_run, history, weights, write_experiment

SWEEP = ("-m", *QUICK, "data.limit=100", "sweep.fuse=off")
RATES = "optim.lr=tag(log,interval(1e-4,0.3))"

pytestmark = pytest.mark.usefixtures("without_charts")


def params(sweep):
    return [trial["params"] for trial in sweep["trials"]]


def config(trial):
    return json.loads(Path(trial["dir"], "run.json").read_text())["config"]


def test_lists_make_a_full_grid_over_keys_groups_and_layers(cli):
    sweep = cli.ok(*SWEEP, "optim=sgd,adamw", "model.layers.1.nop=range(8,17,8)")
    assert params(sweep) == [
        {"optim": name, "model.layers.1.nop": width}
        for name in ("sgd", "adamw")
        for width in (8, 16)
    ]
    assert [trial["epochs"] for trial in sweep["trials"]] == [3] * 4
    assert sweep["best"] == max(sweep["trials"], key=lambda t: t["metrics"]["neg_loss"])["run"]
    alone = cli.ok(*QUICK, "data.limit=100", "optim=adamw", "model.layers.1.nop=16")
    assert_same_run(sweep["trials"][3], alone)


def test_yaml_spaces_have_conditions_and_feed_interpolations(cli, tmp_path):
    text = """
        vars: {rate: 0.01}
        optim: {lr: "${vars.rate}"}
        sweep:
          space:
            optim.momentum: {values: "0.0,0.5", when: {optim.name: sgd}}
            optim: choice(sgd, adamw)
            vars: {rate: [0.02]}
            seed: [1, 2]
    """
    sweep = cli.ok(*SWEEP, *write_experiment(tmp_path, "mine", text), "seed=3")
    optimisers = [config(trial)["optim"] for trial in sweep["trials"]]
    assert [(o["name"], o["momentum"], o["lr"]) for o in optimisers] == [
        ("sgd", 0.0, 0.02),
        ("sgd", 0.5, 0.02),
        ("adamw", 0.9, 0.02),
    ]


@pytest.mark.parametrize("search", ["random", "tpe"])
def test_twenty_samples_of_four_possibilities_train_four_times(cli, search):
    space = ("optim.lr=0.1,0.01,1e-1", "optim.momentum=0,0.9")
    sweep = cli.ok(*SWEEP, *space, f"sweep.search={search}", "sweep.trials=20")
    assert len({tuple(point.values()) for point in params(sweep)}) == len(sweep["trials"]) == 4


@pytest.mark.parametrize("search", ["random", "tpe"])
def test_an_extended_sweep_equals_the_longer_one(cli, search):
    words = (*SWEEP, RATES, f"sweep.search={search}", "train.epochs=1")
    short = cli.ok(*words, "sweep.trials=9")
    extended = cli.ok("resume", "last", "sweep.trials=12")
    assert extended["trials"][:9] == short["trials"]
    assert params(extended) == params(cli.ok(*words, "sweep.trials=12"))
    assert params(short)[0] != params(cli.ok(*words, "sweep.trials=1", "sweep.seed=1"))[0]
    assert "total" in cli.refused("resume", short["sweep"], "sweep.trials=3")


def test_invalid_points_are_named_first_or_fail_alone(cli):
    message = cli.refused(*SWEEP, "model.layers.3.nop=10,7")
    assert "model.layers.3.nop=7" in message
    assert "model.layers.3.nop=10:" not in message
    assert "optim.momentum=1:" in cli.refused("check", *SWEEP, "optim.momentum=interval(0.5,1)")
    assert not Path("outputs").exists()
    sweep = cli.ok(*SWEEP, "model.layers.3.nop=7,10", "sweep.skip_invalid=true")
    assert [trial["status"] for trial in sweep["trials"]] == ["failed", "finished"]
    assert "10 scores" in sweep["trials"][0]["reason"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([RATES, "sweep.search=tpe", "sweep.scheduler=pbt"], "cannot be combined"),
        ([RATES, "sweep.search=grid"], "no grid"),
        (["optim.lr=tag(log,interval(0,1))"], "above 0"),
        (["optim.lr=range(0,1,0)"], "optim.lr"),
        (["optim.lr=interval(0,inf)"], "finite"),
        (["optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["seed=range(1000)", "optim.lr=range(1000)"], "more than 100,000"),
        (["seed=1,2", "sweep.seeds=2"], "seed"),
        (["launcher=ray,local"], "cannot be swept"),
        (["model.layers.1.nop=8,16", "sweep.scheduler=pbt"], "share the network"),
    ],
)
def test_bad_sweeps_are_refused(cli, words, expected):
    assert expected in cli.refused(*SWEEP, *words)


def test_any_metric_can_be_the_objective(cli):
    sweep = cli.ok(*SWEEP, "optim.lr=0.001,0.1", "objective.metric=val_err1", "objective.mode=max")
    assert sweep["best"] == sweep["trials"][0]["run"]


def test_a_diverged_trial_never_wins_and_prunes_no_other(cli):
    rising = ("schedule=step", "schedule.every=2", "schedule.gamma=1e30,1")
    sweep = cli.ok(*SWEEP, *rising, "optim.lr=0.1,0.0001")
    assert [trial["status"] for trial in sweep["trials"]][:3] == ["diverged"] * 2 + ["finished"]
    assert sweep["best"] == sweep["trials"][2]["run"]
    with_nan, without = (
        cli.ok(*SWEEP, f"optim.lr={first}0.05,0.001,0.1", "sweep.scheduler=asha", "train.epochs=5")
        for first in ("1e30,", "")
    )
    assert [t["epochs"] for t in with_nan["trials"][1:]] == [t["epochs"] for t in without["trials"]]
    assert [trial["status"] for trial in without["trials"]][:2] == ["finished", "stopped"]
    assert cli(*SWEEP, "optim.lr=1e30,1e31").status == 1


def test_budgets_end_a_sweep_and_a_resume_can_raise_them(cli):
    sweep = cli.ok(*SWEEP, "optim.lr=0.0001,0.1,0.2", "sweep.target=-2.0")
    assert (sweep["status"], len(sweep["trials"])) == ("stopped", 2)
    assert len(cli.ok("resume", "last")["trials"]) == 2
    assert [t["epochs"] for t in cli.ok("resume", "last", "sweep.target=null")["trials"]] == [3] * 3
    timed = cli.ok(*SWEEP, RATES, "sweep.max_minutes=0.01", "train.epochs=1000000")
    assert {trial["status"] for trial in timed["trials"]} <= {"stopped", "diverged"}


def test_seeds_rank_by_their_mean_and_leaders_are_confirmed_on_fresh_ones(cli):
    sweep = cli.ok(*SWEEP, "optim.lr=0.0001,0.1,0.01", "sweep.seeds=2", "sweep.confirm=2")
    trials = {trial["run"]: trial for trial in sweep["trials"]}
    first, _, third = sweep["ranking"]
    assert [entry["params"]["optim.lr"] for entry in sweep["ranking"]] == [0.1, 0.01, 0.0001]
    scores = {trials[run]["seed"]: trials[run]["metrics"]["neg_loss"] for run in first["runs"]}
    assert sorted(scores) == [1111, 1112, 1113, 1114, 1115]
    assert first["search"]["mean"] == pytest.approx((scores[1111] + scores[1112]) / 2)
    assert (first["confirmed"]["seeds"], third["confirmed"]) == (3, None)
    assert "beats the runner-up" in sweep["verdict"]
    assert len(cli.ok("resume", "last")["trials"]) == 12
    alike = cli.ok(*SWEEP, "model.layers.1.nop=64,65", "sweep.seeds=3")
    assert "cannot be told" in alike["verdict"]


def test_retention_spares_the_leaders_and_all_metrics(cli):
    sweep = cli.ok(
        *SWEEP, "optim.lr=0.001,0.1,0.01,0.05", "sweep.max_disk_gb=0", "sweep.keep_top=2"
    )
    kept = [t["params"]["optim.lr"] for t in sweep["trials"] if t["checkpoints"]["best"]]
    assert kept == [0.1, 0.05]
    assert all(len(history(trial)) == 3 for trial in sweep["trials"])
    assert cli.ok("eval", "last")["status"] == "finished"
    assert "max_disk_gb" in cli.refused("eval", sweep["trials"][0]["run"])


def test_after_an_exploit_a_member_trains_the_donors_weights_with_its_new_values(cli):
    fixed = ("optim.momentum=0", "train.batch_size=100")
    sweep = cli.ok(
        *SWEEP, *fixed, "optim.lr=0.3,0.0001,0.2,0.1", "sweep.scheduler=pbt", "sweep.trials=2"
    )
    donor, adopter = sweep["trials"]
    rate = history(adopter)[2]["optim.lr"]
    assert rate not in (0.3, 0.0001)
    assert [line["lr"] for line in history(adopter)] == [0.0001, 0.0001, rate]
    # Both take one step from the same weights on the same batch, so only the rate differs.
    shared = weights({"checkpoints": {"last": Path(donor["dir"], "checkpoints", "epoch-0002")}})
    for name, start in shared.items():
        step, donors_step = weights(adopter)[name] - start, weights(donor)[name] - start
        torch.testing.assert_close(step, donors_step * rate / 0.3, atol=1e-6, rtol=0)


def test_the_winners_lineage_covers_its_epochs(cli):
    sweep = cli.ok(*SWEEP, RATES, "sweep.scheduler=pbt", "sweep.pbt.every=1", "train.epochs=6")
    stages = sweep["lineage"]
    trials = {trial["run"]: trial for trial in sweep["trials"]}
    assert len(stages) > 1
    assert stages[-1]["run"] == sweep["best"]
    epochs = [(s, e) for s in stages for e in range(s["first_epoch"], s["last_epoch"] + 1)]
    assert [epoch for _, epoch in epochs] == list(range(1, trials[sweep["best"]]["best_epoch"] + 1))
    for stage, epoch in epochs:
        assert history(trials[stage["run"]])[epoch - 1]["lr"] == stage["params"]["optim.lr"]


def test_the_leaderboard_sorts_and_exports(cli):
    sweep = cli.ok(*SWEEP, "optim.lr=0.01,0.1", "name='=1+1','b'", "seed=1,2")
    rows = list(csv.DictReader(io.StringIO(cli("runs", "last", "--csv").out)))
    assert rows[0]["run"] == sweep["best"]
    assert float(rows[0]["neg_loss"]) == max(float(row["neg_loss"]) for row in rows)
    assert "'=1+1" in {row["name"] for row in rows}
    by_rate = cli.ok("runs", sweep["sweep"], "--sort", "optim.lr")["trials"]
    assert [trial["params"]["optim.lr"] for trial in by_rate] == [0.01, 0.01, 0.1, 0.1]
    assert "not tested" in cli("runs", "last").out
    assert "neg_loss" in cli.refused("runs", "last", "--sort", "neg_los")


def test_a_pruned_trial_can_be_resumed_alone(cli):
    words = (*SWEEP, "optim.lr=0.1,0.001", "sweep.scheduler=asha")
    pruned = cli.ok(*words)["trials"][1]
    assert pruned["epochs"] == 1
    assert_same_run(
        cli.ok("resume", pruned["run"]), cli.ok(*QUICK, "data.limit=100", "optim.lr=0.001")
    )


def test_the_experiments_own_sweep_runs_when_no_space_is_given(cli):
    sweep = cli.ok(*SWEEP, "sweep.trials=3")
    assert [len(point) for point in params(sweep)] == [3, 3, 3]


def test_pruned_seeds_prove_no_lead(cli):
    words = ("optim.lr=0.1,0.09", "sweep.seeds=3", "sweep.scheduler=asha", "train.epochs=6")
    assert "not all of their trials ran to the end" in cli.ok(*SWEEP, *words)["verdict"]


def test_a_glob_sweeps_a_groups_files(cli):
    assert params(cli.ok(*SWEEP, "optim=glob(s*)")) == [{"optim": "sgd"}]


def test_an_extension_refuses_changed_data(cli):
    x, y = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 3
    np.savez("a.npz", x=x, y=y)
    cli.ok(*SWEEP, "data=arrays", "data.path=a.npz", RATES, "sweep.trials=2")
    np.savez("a.npz", x=x + 1, y=y)
    assert "has changed" in cli.refused("resume", "last", "sweep.trials=3")


def test_an_extension_does_not_read_the_environment_again(cli, monkeypatch):
    monkeypatch.setenv("MOMENTUM", "0.1")
    cli.ok(*SWEEP, RATES, "sweep.trials=1", "optim.momentum='${oc.decode:${oc.env:MOMENTUM}}'")
    monkeypatch.setenv("MOMENTUM", "0.9")
    trials = cli.ok("resume", "last", "sweep.trials=2")["trials"]
    assert [config(trial)["optim"]["momentum"] for trial in trials] == [0.1, 0.1]


def test_more_epochs_retrain_trials_whose_checkpoints_are_gone(cli):
    cli.ok(*SWEEP, "optim.lr=0.001,0.1", "sweep.max_disk_gb=0", "sweep.keep_top=1")
    done = cli("resume", "last", "train.epochs=4", "--json")
    assert [trial["epochs"] for trial in done.json["trials"]] == [4, 4]
    assert "trained again from their start" in done.err


def test_a_crash_in_the_middle_of_an_extension_still_extends_every_trial(cli, monkeypatch):
    cli.ok(*SWEEP, "optim.lr=0.01,0.1")
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.store.runs.RunFolder.reopen", Mock(side_effect=OSError))
        assert cli("resume", "last", "train.epochs=5").status == 1
    assert [trial["epochs"] for trial in cli.ok("resume", "last")["trials"]] == [5, 5]


def test_more_patience_takes_up_the_trials_that_ran_out_of_it(cli):
    cli.ok(*SWEEP, "optim.lr=0", "seed=1,2", "train.patience=1", "train.epochs=9")
    assert [
        trial["epochs"] for trial in cli.ok("resume", "last", "train.patience=3")["trials"]
    ] == [4, 4]


def test_finishing_a_pruned_trial_updates_its_sweep(cli):
    sweep = cli.ok(*SWEEP, "optim.lr=0.1,0.09", "sweep.scheduler=asha")
    assert "not all of their trials ran to the end" in sweep["verdict"]
    cli.ok("resume", sweep["trials"][1]["run"])
    assert "one seed" in json.loads(Path(sweep["dir"], "outcome.json").read_text())["verdict"]


def test_a_trials_model_is_freed_before_the_next_is_built(cli, monkeypatch):
    models, alive, build = [], [], Trainer.__init__

    def build_in_a_cycle(engine, *arguments):
        alive.append(sum(model() is not None for model in models))
        build(engine, *arguments)
        engine.itself = engine
        models.append(weakref.ref(engine.model))

    monkeypatch.setattr(Trainer, "__init__", build_in_a_cycle)
    gc.disable()
    try:
        cli.ok(*SWEEP, "optim.lr=0.01,0.02,0.03")
    finally:
        gc.enable()
    assert alive == [0, 0, 0]
