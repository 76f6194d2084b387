import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.support import assert_same_run, weights


def test_tables_resume_exactly(cli, everything):
    words = [*everything, "schedule=constant"]
    straight = cli.ok(*words)
    first = cli.ok(*words, "train.epochs=1")
    assert_same_run(straight, cli.ok("resume", first["run"], "train.epochs=3"))
    assert weights(straight)["0.1.0.rows.squares"].any()


def test_eval_and_predict_agree_with_the_run(cli, everything, tmp_path):
    run = cli.ok(*everything)
    metrics = run["metrics"]
    assert metrics["val_auc"] > 0.7
    assert cli.ok("eval", run["run"])["metrics"]["test_loss"] == metrics["test_loss"]
    lines = (tmp_path / "log.txt").read_text().splitlines()
    labels = [int(line[2]) for line in lines]
    (tmp_path / "unlabelled.txt").write_text("\n".join(line[4:] for line in lines))
    for name in ("log.txt", "unlabelled.txt"):
        cli.ok("predict", run["run"], "--input", name, "--output", "chances.npy")
        chances = np.load("chances.npy")[:, 0]
        assert log_loss(labels, chances) == pytest.approx(metrics["test_loss"], abs=1e-5)
        assert roc_auc_score(labels, chances) == pytest.approx(metrics["test_auc"], abs=1e-4)
    cli.ok("predict", run["run"], "--input", "log.txt", "--output", "chances.csv")
    written = np.loadtxt("chances.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(written[:, 1], chances, atol=1e-6)


@pytest.mark.parametrize("model", ["logistic", "slot_tower"])
def test_criteo(cli, criteo, model):
    assert cli.ok(*criteo, f"model={model}", "launcher=local")["metrics"]["test_auc"] >= 0.72


def test_what_does_not_fit_is_refused(cli, everything):
    assert "task: click needs" in cli.refused("check", "task=click")
    assert "takes the slots of data=clicks" in cli.refused("check", "model=logistic")
    assert "paramserver trains click" in cli.refused(
        "check", "engine=paramserver", "engine.workers=1"
    )
    assert "data.path" in cli.refused("check", "+exp=ctr")
    wrong_slot = "model.layers.0.layers.0.slots=[2]"
    assert "from 0 to 1" in cli.refused("check", *everything, wrong_slot)
    crowd = "engine=paramserver", "engine.workers=5000"
    assert "engine.workers" in cli.refused("check", *everything, *crowd)


def test_a_model_without_a_sigmoid_predicts_chances_and_keeps_its_row_width(cli, everything):
    run = cli.ok(*everything, "model.layers=[{type:slot_embedding,nop:4},{type:fc,nop:auto}]")
    cli.ok("predict", run["run"], "--input", "log.txt", "--output", "chances.npy")
    labels = np.loadtxt("log.txt", usecols=1)
    loss = log_loss(labels, np.load("chances.npy")[:, 0])
    assert loss == pytest.approx(run["metrics"]["test_loss"], abs=1e-5)
    assert "Keep that nop" in cli.refused("reload=last", "model.layers.0.nop=3")
