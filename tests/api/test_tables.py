"""Training on a table or on arrays, then `eval` and `predict`."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from orchestrator.api.predicting import Predictor
from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint
from tests.data.tables import as_csv, houses, save
from tests.support import assert_same_run, weights

QUICK = ("launcher=local", "resources.cpus=1", "optim.lr=0.01")
TABLE = ("+exp=table", "data.path=train.csv", "train.epochs=10", *QUICK)


@pytest.fixture(autouse=True)
def files(tmp_path):
    save(tmp_path / "train.csv", houses(300))
    save(tmp_path / "new.csv", houses(40, seed=1))


def predicted(cli, path):
    cli.ok("predict", "last", "--input", path, "--output", "out.csv")
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


def test_regression_is_scored_and_predicted_in_the_labels_units(cli):
    run = cli.ok(*TABLE, "data.label=price")
    assert run["metrics"]["val_r2"] > 0.95
    assert Path(run["dir"], "artifacts/predictions.png").read_bytes().startswith(b"\x89PNG")
    metrics = cli.ok("eval", "last", "data.test_path=new.csv", "resources.cpus=1")["metrics"]
    assert metrics["val_mae"] == run["metrics"]["val_mae"]

    frame = pd.read_csv("new.csv")
    other = frame.iloc[:, 3::-1].rename(columns=str.title)
    other.to_csv("other.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    Path("train.csv").unlink()
    prices = [float(row["predicted_price"]) for row in predicted(cli, "other.csv")]
    scores = {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}
    for name, score in scores.items():
        assert metrics[f"test_{name}"] == pytest.approx(score(frame.price, prices), rel=1e-4)

    predictor = Predictor(Checkpoint.open(Path(run["checkpoints"]["best"])))
    frame.to_parquet("new.parquet")
    mixed = frame.assign(rooms=[str(frame.rooms[0]), *frame.rooms[1:]])
    for given in (frame, mixed, frame.to_dict("list"), frame.to_dict("records"), "new.parquet"):
        assert predictor.outputs(given)[:, 0].tolist() == prices
    with pytest.raises(BadInput, match="named columns"):
        predictor.outputs(np.zeros((2, 4)))


def test_classification_predicts_names_despite_gaps_and_unseen_categories(cli, caplog):
    run = cli.ok(*TABLE, "data.label=kind", "data.test_path=new.csv")
    assert run["metrics"]["test_err1"] <= 5
    rows = [["city", "price", "rooms", "größe"], ["Oslo", 3e5, 1, ""], ["köln", "", 6, 1500]]
    found = predicted(cli, save(Path("few.csv"), rows))
    assert [row["label_1"] for row in found] == ["flat", "villa"]
    assert "unseen category, read as none of the known: city (1)" in caplog.text
    save(Path("few.csv"), [row[1:] for row in rows])
    assert "column 'city'" in cli.refused("predict", "last", "--input=few.csv", "--output=o.npy")
    Path("new.csv").write_text(as_csv(houses()).replace("villa", "barn"), "utf-8")
    assert "barn" in cli.refused("eval", "last", "data.path=new.csv", "data.test_path=null")


def test_a_short_file_takes_the_training_files_decimal_mark(cli):
    Path("train.csv").write_text("x;y\n" + "".join(f"{n},25;{n},5\n" for n in range(40)))
    cli.ok(*TABLE, "data.label=y", "train.epochs=1")
    Path("a.csv").write_text("x;note\n1,250;\n")
    Path("b.csv").write_text("x\n1.25\n")
    Path("c.csv").write_text("x\n1,25\n")
    assert predicted(cli, "a.csv") == predicted(cli, "b.csv") == predicted(cli, "c.csv")


def test_the_objective_must_suit_the_chosen_task(cli):
    words = ("check", *TABLE, "objective.metric=val_err1")
    assert "val_mae" in cli.refused(*words, "data.label=price")
    assert cli.ok(*words, "data.label=kind")["output_shape"] == [2]


def test_a_resumed_table_run_is_exact(cli):
    words = (*TABLE, "data.label=price", "schedule=constant")
    whole = cli.ok(*words, "train.epochs=3")
    cli.ok(*words, "train.epochs=1")
    assert_same_run(cli.ok("resume", "last", "train.epochs=3"), whole)


def test_regression_of_arrays_with_whole_numbers_and_several_outputs(cli):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = np.round(x * [50, 3000] + [1e9, -5e4]).astype(np.int64)
    np.savez("data.npz", x=x, y=y)
    np.save("inputs.npy", x)
    arrays = ("data=arrays", "data.path=data.npz", *QUICK)
    assert "task=regression" in cli.refused(*arrays)
    cli.ok(*arrays, "task=regression")
    cli.ok("predict", "last", "--input", "inputs.npy", "--output", "out.npy")
    assert min(r2_score(y, np.load("out.npy"), multioutput="raw_values")) > 0.95
    np.savez("data.npz", x=x, y=y[:, 0])
    assert cli.ok("check", *arrays, "task=regression")["output_shape"] == [1]
    np.savez("data.npz", x=x)
    assert "numbers as labels" in cli.refused(*arrays, "task=regression")
    assert "has classes" in cli.refused("check", "task=regression")


def test_on_ray_the_choices_are_shown_once(shell):
    done = shell(
        "+exp=table",
        "data.path=train.csv",
        "data.label=price",
        "resources.cpus=1",
        "train.epochs=1",
    )
    assert done.status == 0, done.err
    assert done.err.count("Task: regression of 'price'") == 1
    assert "val_rmse" in done.out


def test_the_baseline_is_gradient_boosting_on_the_same_rows(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.uniform(size=400), "noise": random.normal(size=400)})
    frame = frame.assign(y=np.where(frame.x > 0.5, 1000.5, 0.5))
    frame[:300].to_csv("steps.csv", index=False)
    frame[300:].assign(y=frame.y[300:] + 100).to_csv("later.csv", index=False)
    words = (*TABLE, "data.path=steps.csv", "data.test_path=later.csv", "data.label=y")

    metrics = cli.ok(*words, "train.epochs=1")["metrics"]

    # Trees learn a step almost exactly, so their error is the shift, in the label's own units.
    assert metrics["baseline_rows"] == 270
    assert metrics["baseline_val_mae"] < 40
    assert metrics["baseline_test_mae"] == pytest.approx(100, abs=25)
    without = cli.ok(*words, "train.epochs=1", "data.baseline=false")["metrics"]
    assert without["test_mae"] == metrics["test_mae"]
    assert not any(name.startswith("baseline") for name in without)


def test_check_shows_each_column_and_counts_the_classes(cli):
    rows = [[n, n % 7 / 2, f"2024-01-{n % 28 + 1:02}", "ab"[n % 4 == 0]] for n in range(40)]
    save(Path("seen.csv"), [["row", "size", "day", "kind"], *rows])

    found = cli.ok("check", "+exp=table", "data.path=seen.csv", "data.label=kind")

    kinds = {column["column"]: column["kind"] for column in found["columns"]}
    assert kinds == {"row": "left out", "size": "number", "day": "date", "kind": "label"}
    assert found["classes"] == {"a": 27, "b": 9}


def test_bins_are_fitted_to_the_training_rows_and_saved_with_the_model(cli):
    x = np.random.default_rng(0).lognormal(0, 4, 600)
    pd.DataFrame({"x": x, "y": np.where(x > 1, "high", "low")}).to_csv("skew.csv", index=False)
    words = (*TABLE, "data.path=skew.csv", "data.label=y", "data.baseline=false")

    # Once standardised, nearly all of these values lie too close together for a plain network.
    assert cli.ok(*words, "model=table_mlp")["metrics"]["val_err1"] > 20
    assert cli.ok(*words)["metrics"]["val_err1"] < 7

    save(Path("far.csv"), [["x"], [0.01], [100], [1e30]])
    assert [row["label_1"] for row in predicted(cli, "far.csv")] == ["low", "high", "high"]


def test_a_plain_first_layer_reloads_into_the_binned_one_unchanged(cli):
    x = np.random.default_rng(0).lognormal(0, 2, 300)
    pd.DataFrame({"x": x, "y": np.sqrt(x)}).to_csv("skew.csv", index=False)
    words = (*TABLE, "data.path=skew.csv", "data.label=y", "data.baseline=false")
    plain = cli.ok(*words, "model=table_mlp")
    again = (*words, "model=table_binned", f"reload={plain['dir']}")

    evaluated = cli.ok(*again, "eval_only=true")
    unmoved = cli.ok(*again, "optim.lr=1e-30", "train.epochs=1")
    trained = cli.ok(*again)

    for result in (evaluated, unmoved):
        assert result["metrics"]["val_loss"] == pytest.approx(plain["metrics"]["val_loss"])
    # The largest numbers lie far beyond the new layer's own clipping.
    assert weights(unmoved)["0.clip"] > x.max()
    assert weights(trained)["0.bin_weight"].abs().max() > 0


def test_a_wide_table_gets_fewer_bins_for_each_column(cli):
    rows = np.random.default_rng(0).normal(size=(40, 1001))
    pd.DataFrame(rows).add_prefix("c").to_csv("wide.csv", index=False)
    result = cli.ok(*TABLE, "data.path=wide.csv", "data.label=c0", "data.baseline=false")
    assert weights(result)["0.middles"].shape == (1000, 4)
