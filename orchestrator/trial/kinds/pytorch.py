"""What the kinds that train in this process share: a device, and the dataset."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.hardware import claimed
from orchestrator.trial.build import dataset_identity, load_dataset, require_same_data
from orchestrator.trial.events import Share
from orchestrator.trial.kind import Kind
from orchestrator.trial.recorder import Recorder

# A reused worker keeps the last dataset for its next trial.
_loaded: dict[str, Dataset] = {}


class PyTorchKind(Kind):
    def __init__(self, runs: list[Recorder], share: Share, device: str) -> None:
        super().__init__(runs, share, device)
        self.config, self.device = config_of(self.run), torch.device(device)
        self.dataset = dataset = dataset_of(self.run)
        auto_size = None if self.config.trainer else self.config.task.auto_size(dataset.info)
        for run in runs:
            run.describe_model(
                data=dataset.info.to_tree(),
                auto_size=auto_size,
                data_fingerprint=dataset.fingerprint,
            )

    @staticmethod
    @contextmanager
    def claim(share: Share) -> Iterator[str]:
        # With several workers, the GPUs are theirs.
        with claimed(share.threads, share.gpus if share.workers == 1 else 0) as device:
            yield str(device)


def config_of(run: Recorder) -> RunConfig:
    assert isinstance(run.config, RunConfig)
    return run.config


def dataset_of(run: Recorder) -> Dataset:
    config, fingerprint = config_of(run), run.record.data_fingerprint
    key = repr((dataset_identity(config, run.start), fingerprint, run.code))
    if key not in _loaded:
        _loaded.clear()
        dataset = load_dataset(config, run.start)
        require_same_data(dataset, fingerprint, config)
        _loaded[key] = dataset
    return _loaded[key]
