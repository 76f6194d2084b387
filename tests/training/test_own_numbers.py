"""The numbers that come from the user's own code mean what that code means."""

from pathlib import Path

import pytest

CODE = """
import torch
import torch.nn.functional as F
from torch import nn

def ending_in(layer):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), getattr(nn, layer)(1))

class Soft(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
    def forward(self, x):
        return super().forward(x.flatten(1)).softmax(1)

def total(output, target):
    return (output if output.min() >= 0 else output.exp()).sum(1).mean()

def lowest(output, target):
    return output.min()

def points():
    torch.manual_seed(0)
    return [{"x": torch.randn(4), "labels": int(n % 3 == 0)} for n in range(400)]

class WithLoss(nn.Linear):
    def __init__(self, rare):
        super().__init__(4, 2)
        self.weights = torch.tensor([1.0, rare])
    def forward(self, x, labels=None):
        scores = super().forward(x)
        if labels is None:
            return {"logits": scores}
        return {"loss": F.cross_entropy(scores, labels, self.weights), "logits": scores}

def returns_its_last(config, context):
    for loss in (0.5, 0.1, 0.9):
        context.report({"val_loss": loss})
    return {"val_loss": loss, "test_loss": 2}
"""
QUICK = ("launcher=local", "resources.cpus=1", "--config-dir", ".")


@pytest.fixture(autouse=True)
def code(cli, without_pictures):
    Path("figures.py").write_text(CODE)


@pytest.mark.parametrize("model", ["ending_in,layer:Softmax", "Soft", "ending_in,layer:LogSoftmax"])
def test_a_metric_gets_the_probabilities_that_the_model_gives(cli, model):
    words = [f"+task.metrics.{name}._target_=figures.{name}" for name in ("total", "lowest")]
    words += ["train.epochs=1", "data.limit=64", f"+model={{_target_:figures.{model}}}"]
    metrics = cli.ok(*QUICK, *words)["metrics"]
    assert metrics["val_total"] == pytest.approx(1)
    assert (metrics["val_lowest"] < 0) == ("Log" in model)


@pytest.mark.parametrize("rare", [1.0, 9.0])
def test_a_models_own_loss_that_depends_on_the_batch_is_refused(cli, rare):
    model = f"model={{_target_:figures.WithLoss,rare:{rare}}}"
    done = cli("check", *QUICK, "data={_target_:figures.points}", model)
    assert ("depend on the batch size" in done.err, done.status) == (rare != 1, 2 * (rare != 1))


def test_what_a_function_returns_leaves_its_best_epoch_its_score(cli):
    run = cli.ok(*QUICK, "trainer._target_=figures.returns_its_last", "train.epochs=3")
    wanted = {"val_loss": 0.1, "neg_loss": -0.1, "final_val_loss": 0.9, "test_loss": 2}
    assert wanted.items() <= run["metrics"].items()
