"""`eval` and `reload=` on other data than a model was trained on."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from orchestrator.api.predicting import Predictor
from orchestrator.config.run import RunConfig
from orchestrator.run.recorder import Recorder
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.runs import RunFolder
from orchestrator.trainables.pytorch.runner import dataset_of
from tests.data.tables import houses, save

LOCAL = ("launcher=local", "resources.cpus=1")
TABLE = ("+exp=table", "data.path=a.csv", "train.epochs=1", *LOCAL)
X = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)


def imported(cli, outputs):
    """A model whose outputs are nine times its first inputs."""
    torch.save({"0.weight": torch.eye(4), "1.weight": torch.eye(4)[:outputs] * 9}, "w.pt")
    layers = f"model.layers=[{{type:fc,nop:4,bias:false}},{{type:fc,nop:{outputs},bias:false}}]"
    cli.ok("import", "w.pt", layers, "--input-shape", "4", "--output", "old")
    return ("data=arrays", "data.path=a.npz", *LOCAL)


def best(run):
    return Checkpoint.open(Path(run["checkpoints"]["best"]))


def test_eval_fits_nothing_for_an_imported_model(cli):
    words = (*imported(cli, 1), "task=regression")
    np.savez("a.npz", x=X, y=X[:, 0] * 9)
    assert cli.ok("eval", "old", *words)["metrics"]["test_mae"] < 1e-5
    tuned = cli.ok("reload=old", *words, "train.epochs=1")
    assert "test_mae" not in tuned["metrics"]
    assert best(tuned).manifest.data["preprocessing"]["label"]["std"][0] > 5

    save(Path("a.csv"), houses())
    for data in (["data=table", "data.label=price"], ["data=text"], ["data=clicks"]):
        assert "fits no" in cli.refused("eval", "old", *data, "data.path=a.csv")


def test_unseen_data_is_scored_whole_with_numerals_as_positions(cli):
    words = imported(cli, 4)
    labels = X[:, 1:].argmax(1) + 1
    np.savez("a.npz", x=X, y=labels)
    error = cli.ok("eval", "old", *words)["metrics"]["test_err1"]
    assert error == pytest.approx(100 * np.mean(X.argmax(1) != labels))

    assert "model.layers.1.nop=auto" in cli.refused("reload=old", *words)
    tuned = cli.ok("reload=old", *words, "model.layers.1.nop=auto", "train.epochs=1")
    assert best(tuned).weights()["1.weight"].shape == (3, 4)


def test_a_reused_worker_keeps_data_to_score_apart_from_data_to_train_on(cli):
    np.savez("a.npz", x=X, y=X[:, 0] * 9)
    run = cli.ok("reload=old", *imported(cli, 1), "task=regression", "train.epochs=1")
    folder = RunFolder(Path(run["dir"]))

    def loaded(eval_only):
        recorder = Recorder(
            folder, RunConfig.parse(folder.record().config | {"eval_only": eval_only})
        )
        # The fingerprints would tell these two apart as well.
        recorder.record = recorder.record.model_copy(update={"data_fingerprint": None})
        return dataset_of(recorder)

    assert loaded(False) is loaded(False)
    assert loaded(False).test is None
    assert len(loaded(True).test) == len(X)


def test_training_rows_are_never_called_test_data(cli):
    save(Path("a.csv"), houses())
    save(Path("b.csv"), houses(30, seed=1))
    run = cli.ok(*TABLE, "data.label=price", "data.test_path=b.csv")
    apart = cli.ok("eval", run["run"], "data.test_path=null", *LOCAL)["metrics"]
    assert apart["val_mae"] == run["metrics"]["val_mae"]
    assert "test_mae" not in apart
    other = cli.ok("eval", run["run"], "data.test_path=null", "data.path=b.csv", *LOCAL)["metrics"]
    assert other["test_mae"] == pytest.approx(run["metrics"]["test_mae"])


@pytest.mark.parametrize("label", ["price", "kind"])
def test_eval_knows_a_runs_own_data_where_it_has_moved(cli, label):
    save(Path("a.csv"), houses())
    run = cli.ok(*TABLE, f"data.label={label}")
    Path("a.csv").rename("b.csv")
    metrics = cli.ok("eval", "last", "data.path=b.csv", *LOCAL)["metrics"]
    assert metrics.items() <= run["metrics"].items()


def test_another_label_gets_its_own_task_and_scale(cli):
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.assign(kind=X[:, 0] > 0).to_csv("a.csv", index=False)
    frame.assign(price=X[:, 0] + 1000, rent=X[:, 0] + 5).to_csv("b.csv", index=False)
    run = cli.ok(*TABLE, "data.label=kind", "task=classification")
    assert "add data.task=auto" in cli.refused("reload=last", "task=auto")
    for label, mean in (("price", 1000), ("rent", 5)):
        words = ("data.path=b.csv", f"data.label={label}", "task=auto", "data.task=auto", *LOCAL)
        assert "the model predicts" in cli.refused("eval", run["run"], *words)
        run = cli.ok(f"reload={run['run']}", *words)
        scale = best(run).manifest.data["preprocessing"]["label"]
        assert (scale["names"], round(scale["mean"][0])) == ([label], mean)
    for change in ("ignore=[a]", "max_categories=3", "categorical=[b]", "match_case=true"):
        assert "columns are fixed" in cli.refused("reload=last", f"data.{change}")
    cli.ok("check", "reload=last", "data.ignore=[price]")


def test_another_label_array_gets_its_own_scale(cli):
    np.savez("a.npz", x=X, y=X[:, 0], rent=X[:, 0] + 50)
    cli.ok(*imported(cli, 1), "reload=old", "task=regression", "train.epochs=1")
    assert "predicts 'y'" in cli.refused("eval", "last", "data.label=rent")
    run = cli.ok("reload=last", "data.label=rent", *LOCAL)
    assert round(best(run).manifest.data["preprocessing"]["label"]["mean"][0]) == 50


def test_a_vocabulary_stays_with_its_weights(cli, caplog):
    Path("a.txt").write_text("abc def\n" * 40)
    Path("b.txt").write_text("abc xyz\n" * 40)
    words = ("data.window=8", "train.batch_size=4", "train.epochs=1", "task.sample_length=2")
    layers = "model.layers=[{type:embedding,nop:4},{type:lstm,nop:4},{type:fc,nop:auto}]"
    cli.ok("+exp=char_rnn", "data.path=a.txt", layers, *words, *LOCAL)
    for change in ("vocabulary_path=b.txt", "min_count=2", "max_vocabulary=3"):
        assert "own vocabulary" in cli.refused("reload=last", f"data.{change}")
    assert cli.ok("eval", "last", "data.path=b.txt", *LOCAL)["metrics"]["test_unknown"] == 120
    assert "<unk>: train 38%" in caplog.text


def test_dates_are_the_same_category_typed_or_as_text(cli):
    days = ["2020-01-01", "2020-01-02", "2020-01-02 08:30:00"] * 10
    pd.DataFrame({"day": days, "y": [0.5, 1.5, 2.5] * 10}).to_csv("a.csv", index=False)
    predictor = Predictor(best(cli.ok(*TABLE, "data.label=y")))
    typed = predictor.outputs(pd.DataFrame({"day": pd.to_datetime(days, format="ISO8601")}))
    np.testing.assert_array_equal(typed, predictor.outputs("a.csv"))
    assert len(np.unique(typed.round(5))) == 3


@pytest.mark.parametrize(
    ("section", "key", "value"), [("config", "task", None), ("data", "classes", ["a"])]
)
def test_predict_refuses_a_damaged_manifest(cli, section, key, value):
    imported(cli, 4)
    np.save("x.npy", X)
    manifest = json.loads(Path("old/manifest.json").read_text())
    manifest[section][key] = value
    Path("old/manifest.json").write_text(json.dumps(manifest))
    assert key in cli.refused("predict", "old", "--input", "x.npy", "--output", "y.csv")
