"""Peer A: Ray Tune with reused actors, MLflowLoggerCallback and a checkpoint per epoch."""

import sys
import tempfile
from pathlib import Path

import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback

from orchestrator.launch.session import ray_session
from peers import digits


def trial(config: dict[str, float], data: tuple[digits.Data, digits.Data]) -> None:
    model = digits.network()
    optimiser = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    for _ in range(digits.EPOCHS):
        metrics = digits.run_epoch(model, optimiser, *data)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.state_dict(), optimiser.state_dict()), Path(folder, "state.pt"))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    # Our way of starting Ray keeps it on loopback, and is also quicker than a plain ray.init().
    with ray_session(None):
        results = tune.Tuner(
            tune.with_parameters(trial, data=digits.load()),
            param_space={"lr": tune.grid_search(digits.learning_rates(int(sys.argv[1])))},
            tune_config=tune.TuneConfig(metric="neg_loss", mode="max", reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=str(Path("tune").absolute()),
                callbacks=[MLflowLoggerCallback(digits.STORE, experiment_name="peer")],
                verbose=0,
            ),
        ).fit()
    sys.exit(results.num_errors)
