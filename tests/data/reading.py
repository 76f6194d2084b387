"""Loads a dataset as a run would."""

import pytest
import torch

from orchestrator.data.dataset import DATASETS
from orchestrator.errors import BadInput

CPU = torch.device("cpu")


def configured(name, path=None, **options):
    """Downloads only from mirrors that the test names."""
    given = {"name": name, "path": path and str(path), "download": "mirrors" in options}
    return DATASETS.validate(given | options)


def load(name, path=None, fitted=None, **options):
    return configured(name, path, **options).load(fitted)


def decoded(name, path=None, **options):
    return configured(name, path, **options).decode(None)


def refusal(name, path=None, **options):
    with pytest.raises(BadInput) as caught:
        load(name, path, **options)
    return str(caught.value)


def whole(split):
    """All of a split as one batch."""
    (batch,) = split.eval_batches(len(split), CPU)
    return batch
