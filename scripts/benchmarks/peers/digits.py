"""The work of one digits trial, as `+exp=digits train.epochs=5` defines it."""

import random

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

EPOCHS, BATCH_SIZE, STORE = 5, 64, "sqlite:///outputs/mlflow.db"
Data = tuple[Tensor, Tensor]


def learning_rates(count: int) -> list[float]:
    rng = random.Random(0)
    return [10 ** rng.uniform(-3, -1) for _ in range(count)]


def load() -> tuple[Data, Data]:
    """Ready tensors, with as many training and validation examples as orchestrator uses."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = ((x - x.mean()) / x.std()).float()
    return (x[:1374], y[:1374]), (x[1374:1527], y[1374:1527])


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def run_epoch(
    model: nn.Module, optimiser: torch.optim.Optimizer, train: Data, val: Data
) -> dict[str, float]:
    total = 0.0
    for rows in torch.randperm(len(train[0])).split(BATCH_SIZE):
        loss = F.cross_entropy(model(train[0][rows]), train[1][rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item() * len(rows)
    with torch.no_grad():
        scores = model(val[0])
    val_loss = F.cross_entropy(scores, val[1]).item()
    return {
        "train_loss": total / len(train[0]),
        "val_loss": val_loss,
        "neg_loss": -val_loss,
        "val_err1": 100 * (scores.argmax(1) != val[1]).float().mean().item(),
    }
