"""The 8x8 handwritten digits that scikit-learn ships."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import DATASETS, DataInfo
from orchestrator.data.in_memory import InMemoryData
from orchestrator.data.splitting import hold_out
from orchestrator.errors import BadInput

_TEST_FRACTION = 0.15


@DATASETS.register("digits")
class Digits(InMemoryData):
    WHITE = 16.0

    def decode(self, fitted: DataInfo | None) -> Decoded:
        if self.path is not None:
            raise BadInput(
                f"data.path: the digits are embedded, so {self.path} would not be read. Choose "
                "the dataset that it holds, such as data=cifar10, data=image_folder or data=arrays."
            )
        # Importing scikit-learn takes longer than training on its digits does.
        package = importlib.util.find_spec("sklearn")
        if package is None or package.origin is None:
            raise BadInput("data=digits needs scikit-learn. Install it.")
        source = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        table = np.loadtxt(source, delimiter=",", dtype=np.uint8)
        images, labels = table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(np.int64)
        # The test set stays the same whatever data.split_seed is.
        train, test = hold_out(labels, _TEST_FRACTION, seed=0)
        arrays: dict[str, Any] = {"train_x": images[train], "train_y": labels[train]}
        arrays |= {"test_x": images[test], "test_y": labels[test]}
        return Decoded(arrays, {"classes": [str(digit) for digit in range(10)]}).fingerprinted()
