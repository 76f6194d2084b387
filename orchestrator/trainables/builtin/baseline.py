"""Scores the simpler model that a kind of data offers, on the run's own splits."""

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.store.runs import BASELINE
from orchestrator.tasks.task import Task
from orchestrator.training.engine import Metrics

_CPU, _BATCH = torch.device("cpu"), 4096


def baseline_metrics(config: RunConfig, task: Task, dataset: Dataset, threads: int) -> Metrics:
    """Named `baseline_val_*` and `baseline_test_*`, with the `baseline_rows` that it saw."""
    wanted = getattr(config.data, "baseline", False) and not config.eval_only
    # A loss of the user's own may expect other outputs.
    if not wanted or task.name not in ("classification", "regression") or task.to_tree()["loss"]:
        return {}
    from threadpoolctl import threadpool_limits

    fitted = dataset.info.preprocessing.baseline(
        lambda size: next(dataset.train.train_batches(size, config.seed, _CPU)),
        len(dataset.info.classes) if dataset.info.classes else None,
        threads,
    )
    if fitted is None:
        return {}
    model, rows = fitted
    metrics = {f"{BASELINE}rows": float(rows)}
    splits = {"val": dataset.val if config.validates else None, "test": dataset.test}
    with threadpool_limits(threads), torch.no_grad():
        for name, split in ((name, split) for name, split in splits.items() if split is not None):
            meter = task.start(model.eval(), training=False)
            for batch in split.eval_batches(_BATCH, _CPU):
                meter.step(batch)
            metrics |= {f"{BASELINE}{name}_{key}": value for key, value in meter.result().items()}
    return metrics
