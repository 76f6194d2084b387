"""The tuned Tune: reused actors that share a card, each with the loop of `cifar_eager`.

Usage: FOLDER EPOCHS BATCH_SIZE RATES ACTORS. It prints how many epochs were trained, as JSON.
"""

import sys
from pathlib import Path

import ray
from ray import tune

from orchestrator.launch.session import ray_session
from peers import cifar_eager
from peers.tune_with_mlflow import fit, report


def trial(config: dict[str, float], work: tuple[Path, int, int]) -> None:
    for metrics, state in cifar_eager.train(*work, config["lr"]):
        report(metrics | {"neg_loss": -metrics["val_loss"]}, state)


if __name__ == "__main__":
    folder, epochs, batch_size, rates, actors = sys.argv[1:]
    with ray_session(None):
        has, each = ray.cluster_resources(), 1 / int(actors)
        share = {"cpu": min(has["CPU"] * each, 1), "gpu": min(has.get("GPU", 0), 1) * each}
        trainable = tune.with_parameters(trial, work=(Path(folder), int(epochs), int(batch_size)))
        results = fit(
            tune.with_resources(trainable, share), [*map(float, rates.split(","))], int(actors)
        )
    print(sum(result.metrics.get("training_iteration", 0) for result in results))
    sys.exit(results.num_errors)
