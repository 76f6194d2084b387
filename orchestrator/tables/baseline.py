"""Gradient boosting on a table's own split, to show whether the network earns its keep."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.store.runs import BASELINE
from orchestrator.tasks.task import Task
from orchestrator.training.engine import Metrics

# It has to be quick. It grows a tree for each class, over this many cells in all.
_MOST_CELLS = 20_000_000
_FEWEST_ROWS = 1000
_CPU, _BATCH = torch.device("cpu"), 4096


class _Boosted(nn.Module):
    """It answers as the network does, so that the task's own meter scores both."""

    def __init__(self, trees: Any, classes: int | None) -> None:
        super().__init__()
        self._trees, self._classes = trees, classes

    def forward(self, x: Tensor) -> Tensor:
        if self._classes is None:
            return torch.from_numpy(self._trees.predict(x.numpy())).float()[:, None]
        chances = torch.zeros(len(x), self._classes, dtype=torch.float64)
        chances[:, self._trees.classes_] = torch.from_numpy(self._trees.predict_proba(x.numpy()))
        return chances.clamp(min=1e-12).log().float()


def baseline_metrics(config: RunConfig, task: Task, dataset: Dataset, threads: int) -> Metrics:
    """Named `baseline_val_*` and `baseline_test_*`, with the `baseline_rows` that it saw."""
    wanted = getattr(config.data, "baseline", False) and not config.eval_only
    # A loss of the user's own may expect other outputs.
    if not wanted or task.name not in ("classification", "regression") or task.to_tree()["loss"]:
        return {}
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    classes = len(dataset.info.classes) if dataset.info.classes else None
    cells = dataset.info.input_shape[0] * (classes if classes and classes > 2 else 1)
    if (most_rows := _MOST_CELLS // cells) < _FEWEST_ROWS:
        return {}
    batch = next(dataset.train.train_batches(most_rows, config.seed, _CPU))
    x, y = batch.inputs.numpy(), (batch.targets if classes else batch.targets[0][:, 0]).numpy()
    if classes:
        # Its early stopping holds out some rows of each class.
        counts = batch.targets.unique(return_counts=True)[1]
        if len(counts) < 2:
            return {}
        stops = "auto" if counts.min() > 1 and len(counts) < len(y) / 20 else False
        trees = HistGradientBoostingClassifier(random_state=0, early_stopping=stops)
    else:
        trees = HistGradientBoostingRegressor(random_state=0)
    metrics = {f"{BASELINE}rows": float(len(y))}
    splits = {"val": dataset.val if config.validates else None, "test": dataset.test}
    with threadpool_limits(threads), torch.no_grad():
        model = _Boosted(trees.fit(x, y), classes)
        for name, split in ((name, split) for name, split in splits.items() if split is not None):
            meter = task.start(model.eval(), training=False)
            for batch in split.eval_batches(_BATCH, _CPU):
                meter.step(batch)
            metrics |= {f"{BASELINE}{name}_{key}": value for key, value in meter.result().items()}
    return metrics
