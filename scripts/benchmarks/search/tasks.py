"""Tables of learning curves that stand in for training."""

import json
import zlib
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from orchestrator.config.space import Dimension, Space, Template, Variant

EPOCHS = 50


def space_of(dimensions, baseline=None):
    variants = [Variant(choices={}, tree={})]
    return Space(dimensions, Template(variants=variants, directory=".", baseline=baseline))


class Task:
    """`FAMILY/TASK.npz` has `names`, `configs` and `curves`; `FAMILY/space.json` has the ranges."""

    def __init__(self, path: Path) -> None:
        self.name = f"{path.parent.name}/{path.stem}"
        # The tasks of a family may share their configurations, so they must not share their draws.
        self.seed = zlib.crc32(self.name.encode()) // 2
        with np.load(path) as stored:
            self.keys, configs, self.curves = (stored[k] for k in ("names", "configs", "curves"))
        ranges = json.loads((path.parent / "space.json").read_text())
        self.dimensions = [
            Dimension(key=key, log=bounds.pop("scale") == "log", **bounds)
            for key, bounds in ((str(key), ranges[key]) for key in self.keys)
        ]
        self.space = space_of(self.dimensions)
        self._logs = np.array([d.log for d in self.dimensions])
        ends = [(d.low - d.integer / 2, d.high + d.integer / 2) for d in self.dimensions]
        low, high = self._warped(np.transpose(ends))
        self._widths = high - low
        self._places = self._warped(configs) / self._widths
        lowest = np.nan_to_num(self.curves, nan=np.inf).min(axis=1)
        self._bests, self._ranks = np.sort(lowest), np.sort(lowest).searchsorted(lowest)
        self._configs = configs

    def guesses(self, others):
        """The best configuration on the other tasks, and one that nine in ten beat there."""
        leaders = [task._configs[task._ranks.argsort()[:30]] for task in others]
        configs = np.vstack([*leaders, others[0]._configs[:200]])
        places = self._warped(configs) / self._widths
        ranks = sum(task._ranks[cdist(places, task._places).argmin(1)] for task in others)
        bad = configs[-200:][ranks[-200:].argsort()[180]]
        return {
            kind: {d.key: d.clipped(float(v)) for d, v in zip(self.dimensions, config, strict=True)}
            for kind, config in (("sensible", configs[ranks.argmin()]), ("bad", bad))
        }

    def seconds(self, params):
        """Of one epoch, and 1 on average. The curves have no times, so this is a model.

        In LCBench, a step has a fixed cost for each layer and a row one for each weight, so the
        best are slow. No key of TaskSet changes the cost, so one that matters little is given one.
        """
        if "batch_size" not in params:
            return 20 ** self.dimensions[-1].position(params[self.keys[-1]]) / 6.34
        layers, width = params["num_layers"], params["max_units"] / 512
        return (0.5 + (1 + layers) * 64 / params["batch_size"] + 2 * layers * width**2) / 9.3

    def _warped(self, values):
        return np.where(self._logs, np.log(np.maximum(values, 1e-300, dtype=float)), values)

    def losses(self, params, used):
        """The nearest stored curve that is not among the `used`, to which it is added."""
        place = self._warped([params[key] for key in self.keys]) / self._widths
        offsets = self._places - place
        distances = np.einsum("ij,ij->i", offsets, offsets)
        distances[used] = np.inf
        used.append(int(distances.argmin()))
        return self.curves[used[-1]].tolist()

    def regret(self, loss):
        """The percentage of stored configurations that ever got below `loss`."""
        return 100 * float(np.searchsorted(self._bests, np.float32(loss))) / len(self._bests)


class Trainer:
    """Hands out a task's curves, and logs the loss of every epoch that is paid for.

    A model-based search proposes close points, which would all get the same stored curve and waste
    its budget as real training would not. With `distinct`, no curve is handed out twice.
    """

    def __init__(self, task: Task, distinct: bool) -> None:
        self.task, self._distinct, self._used = task, distinct, []
        self.losses = []

    def start(self, params):
        """Yields a loss for each epoch, which is NaN once it has diverged."""
        return map(self._paid, self.task.losses(params, self._used if self._distinct else []))

    def _paid(self, loss):
        self.losses.append(loss)
        return loss

    def regret(self, epochs):
        return self.task.regret(np.nan_to_num(self.losses[:epochs], nan=np.inf).min())
