"""Peer A: Ray Tune with reused actors, MLflowLoggerCallback and a checkpoint per epoch."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback

from orchestrator.launch.session import ray_session
from peers import digits


def report(metrics: dict[str, float], state: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def fit(trainable: Any, rates: list[float], at_once: int | None = None) -> tune.ResultGrid:
    return tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(
            metric="neg_loss", mode="max", reuse_actors=True, max_concurrent_trials=at_once
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").absolute()),
            callbacks=[MLflowLoggerCallback(digits.STORE, experiment_name="peer")],
            verbose=0,
        ),
    ).fit()


def trial(config: dict[str, float], data: tuple[digits.Data, digits.Data]) -> None:
    model = digits.network()
    optimiser = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    for _ in range(digits.EPOCHS):
        metrics = digits.run_epoch(model, optimiser, *data)
        report(metrics, (model.state_dict(), optimiser.state_dict()))


if __name__ == "__main__":
    # Our way of starting Ray keeps it on loopback, and is also quicker than a plain ray.init().
    with ray_session(None):
        trainable = tune.with_parameters(trial, data=digits.load())
        results = fit(trainable, digits.learning_rates(int(sys.argv[1])))
    sys.exit(results.num_errors)
