"""What may be ranked and claimed, what typed keys do, and what the limits keep."""

import time
from pathlib import Path

import pytest

from orchestrator.sweeps import plan
from tests.support import write_experiment

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")

HERE = ("launcher=local", "resources.cpus=1")
SMALL = ("+exp=digits", *HERE, "data.limit=64", "train.epochs=1")
LOSS = ("--metric", r"val_loss=loss (\S+)", "--json", "--")
CODE = """
import sys, time, torch

def hangs(config, context):
    context.report({"val_loss": 1.0})
    time.sleep(3600)

def best_ones_fail(config, context):
    for epoch in range(3):
        if epoch == 2:
            raise ValueError("late")
        context.report({"val_loss": config["vars"]["x"]})

class Quits(torch.nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode, self.calls = mode, 0

    def forward(self, x):
        self.calls += self.training and len(x) > 2
        if self.mode == "quit" and self.calls == 2:
            sys.exit()
        return x
"""


@pytest.fixture
def own_code(cli):
    Path("mine.py").write_text(CODE)


@pytest.mark.parametrize(
    "swept", ["task.class_weights=null,balanced", "data.split_seed=0,1", "data.limit=32,64"]
)
def test_trials_are_ranked_on_one_measure(cli, swept):
    key = swept.partition("=")[0]
    words = ("check", "-m", *(word for word in SMALL if key not in word), swept)
    assert key in cli.refused(*words)
    assert cli(*words, "objective.metric=val_err1").status == (0 if "task" in key else 2)


def test_a_grid_is_ranked_at_one_length(cli):
    words = ("-m", *SMALL, "optim.lr=0.01,0.05,0.2", "sweep.keep_top=1", "sweep.fuse=off")
    first, whole = cli.ok(*words), cli.ok(*words, "train.epochs=3")
    assert "one length" in cli.refused("resume", first["ranking"][1]["runs"][0], "train.epochs=3")
    assert cli("gc", first["sweep"], "--yes").status == 0
    resumed = cli.ok("resume", first["sweep"], "train.epochs=3")
    assert [e["search"] for e in resumed["ranking"]] == [e["search"] for e in whole["ranking"]]
    cli.ok("resume", whole["best"], "train.epochs=4")
    assert "different lengths" in cli.ok("show", whole["sweep"])["verdict"]


def test_seeds_that_change_nothing_test_nothing(cli):
    sweep = cli("-m", "lr=0.1,5", "sweep.seeds=2", *HERE, *LOSS, "echo", "loss", "{lr}").json
    assert "not tested against seed noise, since every seed gave the same" in sweep["verdict"]


def test_a_gap_too_small_to_print_is_negligible(cli):
    command = ("echo", "loss", "0.{seed}000{x}")
    sweep = cli("-m", "x=1,2", "sweep.seeds=3", *HERE, *LOSS, *command).json
    assert "negligible" in sweep["verdict"] and "beats" not in sweep["verdict"]


def test_trials_that_gave_way_to_failures_do_not_win(cli, own_code):
    words = ("+trainer={_target_:mine.best_ones_fail}", "+vars.x=1,2,3,4", "trial.isolate=false")
    sweep = cli("-m", *SMALL, "train.epochs=3", *words, "sweep.scheduler=asha", "--json").json
    assert sweep["counts"].keys() == {"failed", "pruned"}
    assert (sweep["best"], sweep["status"]) == (None, "failed")


def test_sweep_keys_are_used_or_refused(cli):
    assert "Add -m" in cli.refused(*SMALL, "sweep.seeds=3")
    sweep = cli.ok("-m", *SMALL, "sweep.seeds=2")
    assert [trial["params"] for trial in sweep["trials"]] == [{}, {}]


def test_a_reloaded_run_leaves_its_source_the_name(cli):
    runs = {"first": cli.ok(*SMALL, "name=first")["run"]}
    runs["first-reloaded"] = cli.ok("reload=first")["run"]
    runs["first-reloaded-2"] = cli.ok("reload=first-reloaded")["run"]
    assert {name: cli.ok("show", name)["run"] for name in runs} == runs


def test_an_exit_in_the_drivers_probe_fails_one_trial(cli, own_code, tmp_path):
    layers = "[{type: flatten}, {_target_: mine.Quits, mode: a}, {type: fc, nop: auto}]"
    mine = write_experiment(tmp_path, "mine", f"model: {{layers: {layers}}}")
    words = ("train.batch_size=16", "model.layers.1.mode=a,quit", "trial.isolate=false", "--json")
    assert cli("-m", *mine, *SMALL[1:], *words).json["counts"] == {"finished": 1, "failed": 1}


def test_the_sweeps_time_limit_ends_a_hung_trial(cli, own_code, monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_GRACE_SECONDS", 1)
    words = ("+trainer={_target_:mine.hangs}", "seed=1,2", "trial.isolate=false")
    sweep = cli.ok("-m", *SMALL, "train.epochs=2", *words, "sweep.max_minutes=0.03")
    assert {trial["status"] for trial in sweep["trials"]} == {"stopped"}


@pytest.mark.parametrize("jump", [3600, -3600])
def test_the_pace_ignores_the_wall_clock(cli, monkeypatch, jump):
    real, calls = time.time, Path("calls").absolute()
    calls.touch()
    monkeypatch.setattr(time, "time", lambda: real() + jump * (calls.stat().st_size >= 4))
    script = f"printf x >> {calls}; for n in 3 2 1; do echo loss $n.$0; done"
    words = (
        "x=int(interval(1,999))",
        "sweep.search=auto",
        "sweep.max_minutes=3",
        "sweep.trials=12",
    )
    done = cli("-m", *HERE, *words, *LOSS, "sh", "-c", script, "{x}")
    assert len(done.json["trials"]) == 12


def test_the_disk_limit_spares_the_pareto_front(cli):
    words = ("model.layers.1.nop=2,4,8,16,32", "objective.metric=[val_loss,parameters]")
    sweep = cli.ok("-m", *SMALL, *words, "sweep.keep_top=1", "sweep.max_disk_gb=0")
    kept = {trial["run"] for trial in sweep["trials"] if trial["checkpoints"]["best"]}
    assert len(kept) > 1 and kept >= set(sweep["pareto"])


def test_an_optuna_sampler_sees_values(cli):
    sampler = (
        "sweep.search={_target_:optuna.samplers.PartialFixedSampler,fixed_params:{layers:2},"
        "base_sampler:{_target_:optuna.samplers.RandomSampler}}"
    )
    words = ("layers=1,2,3", "lr=interval(0,1)", "sweep.trials=3", "sweep.first={layers:1}")
    sweep = cli("-m", *words, sampler, *HERE, *LOSS, "echo", "loss", "{layers}", "{lr}").json
    assert [trial["params"]["layers"] for trial in sweep["trials"]] == [1, 2, 2]
