"""`descent.rate=0.1`: gradient descent on a parabola, which needs no PyTorch."""

from collections.abc import Generator

from orchestrator.config.trial import TrialConfig
from orchestrator.run.events import Event
from orchestrator.run.recorder import Epoch, Recorder
from orchestrator.run.runner import Runner
from orchestrator.schema import Config, Count, Positive
from orchestrator.trainables import TRAINABLES
from orchestrator.trainables.interface import Trainable


class Section(Config):
    rate: Positive = 0.1
    epochs: Count = 4


class DescentConfig(TrialConfig):
    descent: Section

    @property
    def subject(self) -> str:
        return "on a parabola"

    @property
    def epochs(self) -> int:
        return self.descent.epochs


class DescentRunner(Runner):
    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        run = self.run
        assert isinstance(run.config, DescentConfig)
        yield from ()  # A longer epoch would yield `Progress` here.
        before = run.history[-1]["x"] if run.history else 1.0
        x = before - run.config.descent.rate * 2 * before
        return {run: Epoch({"x": x, "neg_loss": -(x**2), "epoch_seconds": 0})}


@TRAINABLES.register("descent")
class Descent(Trainable):
    NOUN = "a descent"

    def config_class(self) -> type[TrialConfig]:
        return DescentConfig

    def runner_class(self) -> type[Runner]:
        return DescentRunner
