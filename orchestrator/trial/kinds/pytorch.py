"""What the kinds that train in this process share: a device, and the dataset."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.hardware import claimed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trial.build import check_config, dataset_identity, load_dataset
from orchestrator.trial.events import Share
from orchestrator.trial.loop import Kind
from orchestrator.trial.recorder import Recorder
from orchestrator.trial.summary import Trial
from orchestrator.usercode.tracebacks import user_errors

# A reused worker keeps the last dataset for its next trial.
_loaded: dict[str, Dataset] = {}


class PyTorchKind(Kind):
    CONFIG = RunConfig
    check = staticmethod(check_config)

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
    def check_resume(run: Trial, config: RunConfig) -> Iterable[str]:
        start = Checkpoint.open(run.folder.start_path) if config.reload else None
        dataset = load_dataset(config, start, run.record.data_fingerprint)
        return _what_extension_does(run, config, dataset.train.steps(config.train.batch_size))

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
        _loaded[key] = load_dataset(config, run.start, fingerprint)
    return _loaded[key]


def _what_extension_does(run: Trial, config: RunConfig, steps: int) -> Iterator[str]:
    before, after = run.record.config["train"]["epochs"], config.train.epochs
    done, (saved, inside) = len(run.history), run.folder.progress()
    inside *= saved == done
    if before == after or done >= after or not (done or inside) or config.trainer:
        return
    steps = math.ceil(steps / config.train.accumulate)

    def rate(step: int, epochs: int) -> float:
        return config.schedule.rates(config.optim.lr, steps, epochs)(step)

    last = min(before, after) * steps - 1
    with user_errors(f"schedule: laying it over {after} epochs"):
        rate(after * steps - 1, after)
    if rate(last, before) == rate(last, after):
        yield f"From {before} to {after} epochs. The rate's schedule does not depend on the length."
    else:
        step, epoch = done * steps + inside, f"epoch {done + 1}"
        yield (
            f"From {before} to {after} epochs. The {config.schedule.name} schedule is laid over "
            f"all {after}, so the learning rate goes from {rate(step - 1, before):.3g} to "
            f"{rate(step, after):.3g} as {epoch} {'goes on' if inside else 'begins'}."
        )
