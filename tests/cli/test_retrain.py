import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.space import label
from orchestrator.data.in_memory import ArraySplit
from orchestrator.data.shards import Shard
from tests.support import QUICK, assert_same_run, history

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def test_a_winner_is_trained_again_to_the_same_weights(cli):
    sweep = cli.ok("-m", *QUICK, "optim.lr=0.001,0.05", "name=rates")
    winner = next(trial for trial in sweep["trials"] if trial["run"] == sweep["best"])
    again = cli.ok("retrain", "rates")
    assert "trials" in cli.ok("show", "rates")
    assert cli.ok("show", "rates-retrained")["run"] == again["run"]
    assert again["run"] != winner["run"]
    assert_same_run(again, winner)
    assert cli.ok("retrain", again["run"], "seed=5")["metrics"] != again["metrics"]


def test_a_winner_is_retrained_on_seeds_that_had_no_part_in_the_choice(cli):
    sweep = cli.ok("-m", *QUICK, "optim.lr=0.001,0.05", "sweep.seeds=2", "train.epochs=1")
    again = cli.ok("retrain", sweep["sweep"], "sweep.seeds=3")
    seeds = [trial["seed"] for trial in again["trials"]]
    assert len(set(seeds) - {trial["seed"] for trial in sweep["trials"]}) == 3
    assert again["score"]["seeds"] == 3
    assert_same_run(
        again["trials"][1], cli.ok(*QUICK, "optim.lr=0.05", "train.epochs=1", f"seed={seeds[1]}")
    )
    # Any two retrainings of one experiment can be paired.
    other = cli.ok("retrain", sweep["ranking"][1]["runs"][0], "sweep.seeds=2")
    assert [trial["seed"] for trial in other["trials"]] == seeds[:2]
    assert "--all-data" in cli.refused("retrain", "last", "sweep.seeds=2", "--all-data")


def test_a_retrained_winner_shows_the_values_that_were_chosen(cli):
    words = ("optim.lr=0.001,0.05", "optim.momentum=0.5,0.8", "train.epochs=1")
    chosen = cli.ok("-m", *QUICK, *words)["best_params"]
    done = cli("retrain", "last", "sweep.seeds=2")
    assert f"Winner: {label(chosen)}\n" in done.out
    changed = cli.ok("retrain", "last", "sweep.seeds=2", "optim.momentum=0.1")
    assert changed["best_params"] == {"optim.lr": chosen["optim.lr"]}
    single = cli.ok("retrain", "last")
    rows = cli.ok("compare", changed["sweep"], single["run"])["rows"]
    assert [row["params"] for row in rows] == [changed["best_params"]] * 2
    assert "Winner" not in cli("-m", *QUICK, "train.epochs=1", "sweep.seeds=2").out


def test_a_winner_over_folds_is_not_retrained_on_its_luckiest_fold_alone(cli):
    run = cli.ok(*QUICK, "train.epochs=1")
    folded = cli.ok("retrain", run["run"], "sweep.folds=2")
    assert [trial["fold"] for trial in folded["trials"]] == [0, 1]
    again = cli.ok("retrain", folded["sweep"], "sweep.seeds=2")
    assert [trial["fold"] for trial in again["trials"]] == [0, 1, 0, 1]
    rows = cli.ok("compare", folded["sweep"], again["sweep"])["rows"]
    assert rows[1]["pairs"] == 2
    assert "sweep.folds" in cli.refused("compare", run["run"], folded["sweep"])


def test_all_data_trains_until_the_best_epoch_and_claims_no_validation_score(cli):
    words = ("+exp=digits", "launcher=local", "data.val_fraction=0.5", "train.epochs=5")
    first = cli.ok(*words, "objective.metric=lr", "objective.mode=min", "schedule=constant")
    assert first["best_epoch"] == 1
    assert cli.ok("retrain", first["run"], "--all-data")["epochs"] == 1

    first = cli.ok(*words)
    whole = cli.ok("retrain", first["run"], "--all-data")
    assert whole["epochs"] == whole["best_epoch"] == first["best_epoch"] > 1
    assert whole["metrics"]["test_loss"] < first["metrics"]["test_loss"]
    for result in (whole, cli.ok("eval", whole["run"])):
        assert not [name for name in result["metrics"] if name.startswith(("val", "neg"))]
    longer = cli.ok("resume", whole["run"], "train.epochs=7")
    assert [line["best_epoch"] for line in history(longer)] == list(range(1, 8))
    assert "train.all_data=true" in cli.refused(f"reload={whole['run']}", "train.epochs=1")


def test_what_needs_a_validation_split_is_refused(cli):
    assert "retrain" in cli.refused("-m", *QUICK, "train.all_data=true", "optim.lr=0.1,0.2")
    assert "plateau" in cli.refused(*QUICK, "train.all_data=true", "schedule=plateau")
    cli.ok(*QUICK, "train.epochs=1")
    assert "only evaluated" in cli.refused("retrain", cli.ok("eval", "last")["run"])


def test_own_code_and_commands_are_retrained_only_where_they_were_made(cli, tmp_path):
    (tmp_path / "own.py").write_text("def train(c, context):\n    context.report({'val_loss': 3})")
    run = cli.ok("--config-dir", tmp_path, "trainer._target_=own.train", "launcher=local")
    (tmp_path / "own.py").unlink()
    assert cli.ok("retrain", run["run"])["metrics"]["val_loss"] == 3
    assert cli.ok("retrain", run["run"], "sweep.seeds=2")["counts"] == {"finished": 2}
    assert "loop of its own" in cli.refused("retrain", run["run"], "--all-data")

    words = ("--json", "-m", "launcher=local", "a.b=2,1.50", "--metric", "loss=(.+)")
    sweep = cli(*words, "--", "echo", "{a.b}").json
    assert cli.ok("retrain", sweep["sweep"])["metrics"]["loss"] == 1.5
    assert cli.ok("retrain", sweep["sweep"], "sweep.seeds=2")["score"]["mean"] == 1.5
    # Its seeds change nothing, so its noise is not known.
    assert cli.ok("compare", "last")["rows"][0]["metrics"]["loss"]["interval"] is None
    (tmp_path / "outputs").rename(tmp_path / "received")
    for name in (run["run"], sweep["sweep"]):
        assert "--trust-code" in cli.refused("retrain", name, "output_dir=received")


@given(st.integers(2, 40), st.integers(2, 20), st.integers(2, 9), st.integers(0, 5))
def test_joined_splits_train_on_every_example_once(first, second, batch_size, skipped):
    def split(numbers):
        return ArraySplit(np.zeros((len(numbers), 1), "f"), numbers, np.arange(len(numbers)))

    def labels(shard):
        batches = joined.train_batches(batch_size, 1, torch.device("cpu"), shard)
        return [batch.targets.tolist() for batch in batches]

    joined = split(np.arange(first)).joined(split(first + np.arange(second)))
    whole = labels(Shard())
    assert sorted(label for batch in whole for label in batch) == list(range(first + second))
    assert list(map(len, whole)) == joined.sizes(batch_size)
    assert labels(Shard(skipped=skipped)) == whole[skipped:]
