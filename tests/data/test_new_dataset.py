"""A dataset is one file in the package `data`."""

import sys

import orchestrator.data
from orchestrator.data.dataset import DATASETS

RINGS = """
import numpy as np

from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import DATASETS
from orchestrator.data.in_memory import InMemoryData


@DATASETS.register("rings")
class Rings(InMemoryData):
    points: int = 400

    def decode(self, fitted):
        x = np.random.default_rng(0).normal(size=(self.points, 2)).astype(np.float32)
        y = (np.hypot(*x.T) > 1.2).astype(np.int64)
        return Decoded({"train_x": x, "train_y": y}, {"classes": ["in", "out"]}).fingerprinted()
"""


def test_a_dropped_in_file_is_a_dataset(cli, tmp_path, monkeypatch, request):
    (tmp_path / "rings.py").write_text(RINGS)
    monkeypatch.setattr(DATASETS, "_classes", dict(DATASETS.classes()))
    monkeypatch.setattr(DATASETS, "_discovered", False)
    monkeypatch.setattr(orchestrator.data, "__path__", [*orchestrator.data.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("orchestrator.data.rings"))
    run = cli.ok("data.name=rings", "data.points=600", "launcher=local", "train.epochs=5")
    assert run["metrics"]["val_err1"] < 15
    assert "data.points" in cli.refused("check", "data.name=rings", "data.points=many")
