"""What the epoch loop asks of a kind of trial. Nothing here needs PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trial.events import Event, Share
from orchestrator.trial.recorder import End, Epoch, Recorder


class Kind(ABC):
    """Trains and measures. The loop decides when, and the recorder saves what comes of it.

    It gets one run, except that a stacked model gets several.
    """

    # A run has diverged once one of these metrics is not finite.
    vital_metrics: tuple[str, ...] = ("train_loss", "val_loss")
    # The user's code has come to its end by itself, and has no more epochs to give.
    is_exhausted = False

    def __init__(self, runs: list[Recorder], share: Share, device: str) -> None:
        self.run, self.share = runs[0], share

    @staticmethod
    def claim(share: Share) -> AbstractContextManager[str]:
        """Sets this process up for a job, and names the device that it trains on."""
        return nullcontext("cuda" if share.gpus else "cpu")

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
