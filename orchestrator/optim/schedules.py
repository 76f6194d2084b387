"""Learning-rate schedules. Each is a pure function of the position in the run."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, PlainValidator, SerializeAsAny

from orchestrator.schema import Config, Count, Fraction, Kinds, NonNegative, Positive


class Schedule(Config):
    name: str
    warmup_epochs: NonNegative = 0.0

    @abstractmethod
    def shape(self, position: float, epochs: int) -> float:
        """The share of `optim.lr` once `position` epochs are done."""

    def factor(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The share of `optim.lr` for a step, counted from 0 across the whole run."""
        return self.ramp(step, steps_per_epoch) * self.shape(step / steps_per_epoch, epochs)

    def ramp(self, step: int, steps_per_epoch: int) -> float:
        warmup_steps = self.warmup_epochs * steps_per_epoch
        return (step + 1) / warmup_steps if step + 1 < warmup_steps else 1.0

    def rates(self, lr: float, steps_per_epoch: int, epochs: int) -> Callable[[int], float]:
        """The rate at each step, for weights whose full rate is `lr`."""
        return lambda step: lr * self.factor(step, steps_per_epoch, epochs)


SCHEDULES: Kinds[Schedule] = Kinds("schedule", "name", __package__)
AnySchedule = Annotated[SerializeAsAny[Schedule], PlainValidator(SCHEDULES.validate)]


@SCHEDULES.register("constant")
class Constant(Schedule):
    def shape(self, position: float, epochs: int) -> float:
        return 1.0


@SCHEDULES.register("step")
class Step(Schedule):
    every: Count = 10
    gamma: Positive = 0.1

    def shape(self, position: float, epochs: int) -> float:
        return self.gamma ** int(position // self.every)


@SCHEDULES.register("cosine")
class Cosine(Schedule):
    final: Fraction = 0.0

    def shape(self, position: float, epochs: int) -> float:
        if position <= self.warmup_epochs:
            return 1.0
        progress = (position - self.warmup_epochs) / (epochs - self.warmup_epochs)
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2


@SCHEDULES.register("one_cycle")
class OneCycle(Schedule):
    """A straight line up from `start` to the full rate at `peak_at`, and another down."""

    start: Fraction = 0.04
    peak_at: float = Field(default=0.25, gt=0, lt=1)
    final: Fraction = 0.0

    def shape(self, position: float, epochs: int) -> float:
        progress = position / epochs
        if progress < self.peak_at:
            return self.start + (1 - self.start) * progress / self.peak_at
        return self.final + (1 - self.final) * (1 - progress) / (1 - self.peak_at)
