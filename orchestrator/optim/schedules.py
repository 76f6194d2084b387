"""Learning-rate schedules. Each is a pure function of the position in the run, and of its past."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, TypeAlias

import torch
from pydantic import Field, PlainValidator, SerializeAsAny
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orchestrator.schema import (
    Config,
    ConfigRegistry,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
)

Mode: TypeAlias = Literal["min", "max"]
Rates: TypeAlias = Callable[[int], float]


class Series(NamedTuple):
    """The reports so far of the metric that a schedule watches."""

    values: tuple[float, ...] = ()
    mode: Mode = "min"


NO_SERIES = Series()


class Schedule(Config):
    """`epochs` is the run's length in passes over the data, which need not be a whole number."""

    name: str
    # The first of these three that is set decides how long the warm-up is.
    warmup_steps: Natural | None = None
    warmup_epochs: NonNegative = 0.0
    warmup_fraction: Fraction = 0.0

    @abstractmethod
    def shape(self, position: float, epochs: float, warmup: float) -> float:
        """The share of `optim.lr` once `position` epochs are done. `warmup` is in epochs too."""

    def factor(self, step: int, steps_per_epoch: int, epochs: float) -> float:
        """The share of `optim.lr` for a step, counted from 0 across the whole run."""
        share = self.shape(step / steps_per_epoch, epochs, self._warmup(steps_per_epoch, epochs))
        return self.ramp(step, steps_per_epoch, epochs) * share

    def ramp(self, step: int, steps_per_epoch: int, epochs: float) -> float:
        steps = self._warmup(steps_per_epoch, epochs) * steps_per_epoch
        return (step + 1) / steps if step + 1 < steps else 1.0

    def rates(
        self, lr: float, steps_per_epoch: int, epochs: float, series: Series = NO_SERIES
    ) -> Rates:
        """The rate at each step, for weights whose full rate is `lr`."""
        return lambda step: lr * self.factor(step, steps_per_epoch, epochs)

    def watched(self, objective: str, mode: Mode) -> tuple[str, Mode] | None:
        """The metric whose `Series` it needs, if any, given the run's objective."""
        return None

    def _warmup(self, steps_per_epoch: int, epochs: float) -> float:
        if self.warmup_steps is not None:
            return self.warmup_steps / steps_per_epoch
        return self.warmup_epochs or self.warmup_fraction * epochs


SCHEDULES: ConfigRegistry[Schedule] = ConfigRegistry("schedule", "name", __package__)
AnySchedule = Annotated[SerializeAsAny[Schedule], PlainValidator(SCHEDULES.validate)]


@SCHEDULES.register("constant")
class Constant(Schedule):
    def shape(self, position: float, epochs: float, warmup: float) -> float:
        return 1.0


@SCHEDULES.register("step")
class Step(Schedule):
    every: Count = 10
    gamma: Positive = 0.1

    def shape(self, position: float, epochs: float, warmup: float) -> float:
        return self.gamma ** int(position // self.every)


@SCHEDULES.register("cosine")
class Cosine(Schedule):
    final: Fraction = 0.0

    def shape(self, position: float, epochs: float, warmup: float) -> float:
        if position <= warmup:
            return 1.0
        progress = (position - warmup) / (epochs - warmup)
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2


@SCHEDULES.register("linear")
class Linear(Schedule):
    final: Fraction = 0.0

    def shape(self, position: float, epochs: float, warmup: float) -> float:
        if position <= warmup:
            return 1.0
        return self.final + (1 - self.final) * (epochs - position) / (epochs - warmup)


@SCHEDULES.register("one_cycle")
class OneCycle(Schedule):
    """A straight line up from `start` to the full rate at `peak_at`, and another down."""

    start: Fraction = 0.04
    peak_at: float = Field(default=0.25, gt=0, lt=1)
    final: Fraction = 0.0

    def shape(self, position: float, epochs: float, warmup: float) -> float:
        progress = position / epochs
        if progress < self.peak_at:
            return self.start + (1 - self.start) * progress / self.peak_at
        return self.final + (1 - self.final) * (1 - progress) / (1 - self.peak_at)


@SCHEDULES.register("plateau")
class Plateau(Constant):
    """Falls by `gamma` once the objective has not improved for more than `patience` reports."""

    gamma: float = Field(default=0.5, gt=0, lt=1)
    patience: Natural = 2
    # The least improvement that counts, as a share of the best value.
    threshold: Fraction = 1e-4
    # The share of optim.lr below which it does not fall.
    final: Fraction = 0.0

    def watched(self, objective: str, mode: Mode) -> tuple[str, Mode]:
        return plain_metric(objective, mode)

    def rates(
        self, lr: float, steps_per_epoch: int, epochs: float, series: Series = NO_SERIES
    ) -> Rates:
        scheduler = ReduceLROnPlateau(
            stand_in(1.0), series.mode, self.gamma, self.patience, self.threshold, min_lr=self.final
        )
        share = rate_after(scheduler, series)
        return lambda step: lr * share * self.ramp(step, steps_per_epoch, epochs)


def plain_metric(objective: str, mode: Mode) -> tuple[str, Mode]:
    """A threshold that is relative to the best value needs the loss, and not its negative."""
    return ("val_loss", "min") if (objective, mode) == ("neg_loss", "max") else (objective, mode)


def stand_in(lr: float) -> torch.optim.Optimizer:
    """PyTorch's schedulers run on this from their first step, so they have no state to save."""
    return torch.optim.SGD([torch.zeros(1)], lr, momentum=0.9)


def rate_after(scheduler: ReduceLROnPlateau, series: Series) -> float:
    scheduler.mode = series.mode
    scheduler.best = math.inf if series.mode == "min" else -math.inf
    for value in series.values:
        # Below zero, PyTorch's relative threshold would count a worse value as a better one.
        if scheduler.threshold_mode == "rel":
            below_zero = -math.inf < scheduler.best < 0
            scheduler.threshold = math.copysign(scheduler.threshold, -1 if below_zero else 1)
        scheduler.step(value)
    return float(scheduler.optimizer.param_groups[0]["lr"])
