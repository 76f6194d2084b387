"""The one epoch loop, and what it asks of a kind of trial. Nothing here needs PyTorch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import OrchestratorError
from orchestrator.run.events import EpochSaved, Event, Notice, RunEnded, WorkerResources
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.run.summary import Trial
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.usercode.bundle import Code


@dataclass(frozen=True)
class Checked:
    """A config that can run."""

    config: TrialConfig
    start: Checkpoint | None
    # Of the data.
    fingerprint: str
    # Lists the weights, if it takes only some of those of `start`.
    partial_reload: str | None
    warning: str | None = field(default=None, kw_only=True)
    # The files that a command runs, for its record.
    scripts: Code | None = field(default=None, kw_only=True)

    @property
    def parameters(self) -> int | None:
        """How many the model has, if the product builds it."""
        return None


class Trainable(ABC):
    """Trains and measures. The loop decides when, and the recorder saves what comes of it.

    It gets one run, except that a stacked model gets several.
    """

    CONFIG: ClassVar[type[TrialConfig]]
    # A run has diverged once one of these metrics is not finite.
    vital_metrics: tuple[str, ...] = ("train_loss", "val_loss")
    # The user's code has come to its end by itself, and has no more epochs to give.
    is_exhausted = False

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        self.run, self.resources = runs[0], resources

    @staticmethod
    @abstractmethod
    def check(config: Any, start: Checkpoint | None, memo: dict[str, Any] | None = None) -> Checked:
        """In the driver: refuses what cannot run. A sweep's points share a `memo`."""

    @staticmethod
    @abstractmethod
    def check_resume(run: Trial, config: Any) -> Iterable[str]:
        """In the driver: refuses a run that cannot go on, and says what will differ if it does."""

    @staticmethod
    def claim(resources: WorkerResources) -> AbstractContextManager[str]:
        """Sets this process up for a job, and names the device that it trains on."""
        return nullcontext("cuda" if resources.gpus else "cpu")

    @abstractmethod
    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:
        """Takes up the run where it was last saved. A new run has no checkpoint."""

    @abstractmethod
    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        """The next epoch of each run, or of none if the kind turns out to be exhausted."""

    @abstractmethod
    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        """Does what comes after the last epoch, and adds the final metrics to `end`."""

    def can_pause(self, run: Recorder) -> bool:
        """Whether the run could later go on from the epoch that was saved last."""
        return True

    def close(self) -> None:  # noqa: B027
        """Ends whatever it has started, however the loop was left."""


def train(trainable: Trainable, runs: list[Recorder], until_epoch: int | None) -> Iterator[Event]:
    """Takes the runs from wherever their folders stand to their ends, or to a pause."""
    for run in runs:
        yield from _restore(trainable, run)

    while True:
        for run in _live(runs):
            if end := End("finished") if trainable.is_exhausted else run.reason_to_end():
                yield from _end(trainable, run, end)
        if not (live := _live(runs)):
            return

        # After a crash between the saves of a stacked model's runs, those behind catch up first.
        done = min(run.epoch for run in live)
        behind = [run for run in live if run.epoch == done]
        if until_epoch is not None and done >= until_epoch and _can_pause(trainable, behind[0]):
            return

        epochs = yield from trainable.train_epoch(behind)

        for run, epoch in epochs.items():
            if end := _divergence(trainable, run, epoch):
                yield from _end(trainable, run, end)
            else:
                run.save_epoch(epoch)
        saved = _live(list(epochs))
        for run in saved:
            more_follow = run is not saved[-1]
            yield EpochSaved(run.folder, run.history[-1], more_follow, trainable.can_pause(run))


def _live(runs: list[Recorder]) -> list[Recorder]:
    return [run for run in runs if not run.has_ended]


def _restore(trainable: Trainable, run: Recorder) -> Iterator[Event]:
    checkpoint, went_back = run.recover()
    if went_back:
        yield Notice(went_back)
    trainable.restore(run, checkpoint)
    if run.history:
        # A crash may have come between saving this epoch and reporting it.
        yield EpochSaved(run.folder, run.history[-1], resumable=trainable.can_pause(run))


def _can_pause(trainable: Trainable, run: Recorder) -> bool:
    """One that cannot goes on, unless it has to hand its state to another trial."""
    if not trainable.can_pause(run) and run.record.trial and run.record.trial.evolves:
        raise OrchestratorError(
            "sweep.scheduler=pbt passes state between trials, and the function reported none. "
            "Use context.report(metrics, state)."
        )
    return trainable.can_pause(run)


def _divergence(trainable: Trainable, run: Recorder, epoch: Epoch) -> End | None:
    for name in trainable.vital_metrics:
        if not math.isfinite(value := epoch.metrics.get(name, 0)):
            return End("diverged", f"{name} became {value} in epoch {run.epoch + 1}")
    return None


def _end(trainable: Trainable, run: Recorder, end: End) -> Iterator[Event]:
    run.end((yield from trainable.conclude(run, end)))
    yield RunEnded(run.folder)
