"""What the kinds that train in this process share: a device, and the dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset, Split
from orchestrator.errors import BadInput
from orchestrator.run.events import WorkerResources
from orchestrator.run.loop import Trainable
from orchestrator.run.recorder import Recorder
from orchestrator.run.summary import Trial
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.runs import steps_done
from orchestrator.trainables.builtin.build import check_config, dataset_identity, load_dataset
from orchestrator.training.engine import TrainConfig
from orchestrator.training.hardware import claimed
from orchestrator.training.timeline import Timeline
from orchestrator.trees import Tree
from orchestrator.usercode.tracebacks import user_errors

# A reused worker keeps the last dataset for its next trial.
_loaded: dict[str, Dataset] = {}


class PyTorchTrainable(Trainable):
    CONFIG = RunConfig
    check = staticmethod(check_config)

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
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
        return _what_extension_does(run, config, dataset.train)

    @staticmethod
    @contextmanager
    def claim(resources: WorkerResources) -> Iterator[str]:
        # With several workers, the GPUs are theirs.
        with claimed(resources.threads, resources.gpus if resources.workers == 1 else 0) as device:
            yield str(device)


def config_of(run: Recorder) -> RunConfig:
    assert isinstance(run.config, RunConfig)
    return run.config


def dataset_of(run: Recorder) -> Dataset:
    return cached_dataset(config_of(run), run.start, run.record.data_fingerprint, run.code)


def cached_dataset(
    config: RunConfig, start: Checkpoint | None, fingerprint: str | None, code: Tree | None
) -> Dataset:
    key = repr((dataset_identity(config, start), fingerprint, code))
    if key not in _loaded:
        _loaded.clear()
        _loaded[key] = load_dataset(config, start, fingerprint)
    return _loaded[key]


def _what_extension_does(run: Trial, config: RunConfig, split: Split) -> Iterator[str]:
    if config.trainer:
        return
    before = Timeline(TrainConfig.parse(run.record.config["train"], "train"), split)
    after, (saved, inside) = Timeline(config.train, split), run.folder.progress()
    reports = len(run.history)
    inside *= saved == reports
    done = steps_done(run.history) or reports * after.steps_per_pass
    step = done + inside
    if config.steps and step > after.steps:
        raise BadInput(f"train.steps: run {run.folder.id} has done {step} steps already.")
    if before.steps == after.steps or done >= after.steps or not step:
        return

    def rate(step: int, over: Timeline) -> float:
        return config.schedule.rates(config.optim.lr, over.steps_per_pass, over.passes)(step)

    old, new = (t.steps if config.steps else t.passes for t in (before, after))
    unit, last = "steps" if config.steps else "epochs", min(before.steps, after.steps) - 1
    with user_errors(f"schedule: laying it over {new} {unit}"):
        rate(after.steps - 1, after)
    if rate(last, before) == rate(last, after):
        yield f"From {old} to {new} {unit}. The rate's schedule does not depend on the length."
    else:
        place = f"as epoch {reports + 1} {'goes on' if inside else 'begins'}"
        yield (
            f"From {old} to {new} {unit}. The {config.schedule.name} schedule is laid over "
            f"all {new}, so the learning rate goes from {rate(step - 1, before):.3g} to "
            f"{rate(step, after):.3g} {f'after step {step}' if config.steps else place}."
        )
