"""What the epoch loop drives: the half of a trainable that works in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext

from orchestrator.run.events import Event, WorkerResources
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trees import Tree


class Runner(ABC):
    """Trains and measures. The loop decides when, and the recorder saves what comes of it.

    It gets one run, except that a stacked model gets several.
    """

    # A run has diverged once one of these metrics is not finite.
    vital_metrics: tuple[str, ...] = ("train_loss", "val_loss")
    # The user's code has come to its end by itself, and has no more epochs to give.
    is_exhausted = False
    # It is asked to pause after this epoch.
    until_epoch: int | None = None

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        self.run, self.resources = runs[0], resources

    @staticmethod
    def claim(resources: WorkerResources) -> AbstractContextManager[str]:
        """Sets this process up for a job, and names the device that it trains on."""
        return nullcontext("cuda" if resources.gpus else "cpu")

    @staticmethod  # noqa: B027
    def preload(
        config: Tree, start: Checkpoint | None, fingerprint: str | None, code: Tree | None
    ) -> None:
        """Loads the data once, in a process from which several trials will be forked."""

    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:  # noqa: B027
        """Takes up the run where it was last saved. A new run has no checkpoint."""

    @abstractmethod
    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        """The next epoch of each run, or of none if it turns out to be exhausted."""

    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        """Does what comes after the last epoch, and adds the final metrics to `end`."""
        yield from ()
        return end

    def can_pause(self, run: Recorder) -> bool:
        """Whether the run could later go on from the epoch that was saved last."""
        return run.saves_checkpoints

    def pause(self, run: Recorder) -> bool:
        """Its job ends here. False if it cannot pause, and so trains on."""
        return self.can_pause(run)

    def close(self) -> None:  # noqa: B027
        """Ends whatever it has started, however the loop was left."""
