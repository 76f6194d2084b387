"""What the runners that train in this process share: a device, and the dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from weakref import WeakValueDictionary

import torch

from orchestrator.config.run import RunConfig
from orchestrator.cuda import is_cuda
from orchestrator.data.dataset import Dataset
from orchestrator.run.events import WorkerResources
from orchestrator.run.recorder import Recorder
from orchestrator.run.runner import Runner
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.doubts import save_doubts
from orchestrator.trainables import parse_config, trainable_of
from orchestrator.trainables.builtin.build import dataset_identity, load_dataset
from orchestrator.trainables.builtin.reloading import will_be_trained_on
from orchestrator.trainables.pytorch import config_of
from orchestrator.training.hardware import claimed
from orchestrator.training.kernels import choose_kernels
from orchestrator.trees import Tree

# A reused worker keeps the last dataset for its next trial.
_last: list[Dataset] = []
# With those that other lanes still train on.
_loaded: WeakValueDictionary[str, Dataset] = WeakValueDictionary()


class PyTorchRunner(Runner):
    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        self.config, self.device = config_of(self.run), torch.device(device)
        self.dataset = dataset = dataset_of(self.run)
        has_model = trainable_of(self.config).HAS_MODEL
        if is_cuda(self.device) and not has_model:  # The built-in loop chooses for each step.
            choose_kernels("warn" if self.config.train.deterministic else "default")
        auto_size = self.config.task.auto_size(dataset.info) if has_model else None
        trained_on = will_be_trained_on(self.config, dataset, self.run.start)
        for run in runs:
            save_doubts(run.folder, dataset.doubts)
            run.describe_model(
                data=dataset.info.to_tree(),
                auto_size=auto_size,
                data_fingerprint=dataset.fingerprint,
                trained_on=trained_on,
            )

    @staticmethod
    def preload(
        config: Tree, start: Checkpoint | None, fingerprint: str | None, code: Tree | None
    ) -> None:
        cached_dataset(cast(RunConfig, parse_config(config)), start, fingerprint, code)

    @staticmethod
    @contextmanager
    def claim(resources: WorkerResources) -> Iterator[str]:
        # With several workers, the GPUs are theirs.
        with claimed(resources.threads, resources.gpus if resources.workers == 1 else 0) as device:
            yield str(device)


def dataset_of(run: Recorder) -> Dataset:
    return cached_dataset(config_of(run), run.start, run.record.data_fingerprint, run.code)


def cached_dataset(
    config: RunConfig, start: Checkpoint | None, fingerprint: str | None, code: Tree | None
) -> Dataset:
    key = repr((dataset_identity(config, start), fingerprint, code))
    if (dataset := _loaded.get(key)) is None:
        _last.clear()
        dataset = _loaded[key] = load_dataset(config, start, fingerprint)
    _last[:] = [dataset]
    return dataset
