"""Gradient boosting on a table's own split, to show whether the network earns its keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch

# It has to be quick. It grows a tree for each class, over this many cells in all.
_MOST_CELLS = 20_000_000
_FEWEST_ROWS = 1000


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


def boosted_trees(
    draw: Callable[[int], Batch], width: int, classes: int | None, threads: int
) -> tuple[nn.Module, int] | None:
    """Fitted, and on how many rows. None if the table is too wide for that to be quick."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    cells = width * (classes if classes and classes > 2 else 1)
    if (most_rows := _MOST_CELLS // cells) < _FEWEST_ROWS:
        return None
    batch = draw(most_rows)
    x, y = batch.inputs.numpy(), (batch.targets if classes else batch.targets[0][:, 0]).numpy()
    if classes:
        # Its early stopping holds out some rows of each class.
        counts = batch.targets.unique(return_counts=True)[1]
        if len(counts) < 2:
            return None
        stops = "auto" if counts.min() > 1 and len(counts) < len(y) / 20 else False
        trees = HistGradientBoostingClassifier(random_state=0, early_stopping=stops)
    else:
        trees = HistGradientBoostingRegressor(random_state=0)
    with threadpool_limits(threads):
        return _Boosted(trees.fit(x, y), classes), len(y)
