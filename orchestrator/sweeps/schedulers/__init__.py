"""Schedulers choose how long each trial trains. Each module here registers one."""

from dataclasses import dataclass
from typing import ClassVar

from orchestrator.config.sweep import SweepConfig
from orchestrator.schema import Registry
from orchestrator.sweeps.curves import Curve
from orchestrator.sweeps.pool import Pool


@dataclass(frozen=True)
class Turn:
    """Waiting trials that train next."""

    curves: list[Curve]
    # They pause after this epoch, and wait for another turn.
    until: int | None = None


SCHEDULERS: Registry["Scheduler"] = Registry("scheduler", __name__)


@SCHEDULERS.register("none")
class Scheduler:
    """Trains every trial to its end, in order. The others change a part of that.

    A resume makes a new one, shows `stops` every saved epoch in order, and expects the same turns.
    """

    # Trials wait after each epoch for the answer of `stops`.
    STOPS: ClassVar[bool] = False
    # Trials take over each other's weights and change their values as they train.
    EVOLVES: ClassVar[bool] = False
    # How many configurations it needs, whatever other limit there is, unless the user says.
    POPULATION: ClassVar[int | None] = None

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    @classmethod
    def check(cls, settings: SweepConfig) -> None:
        """Raises BadInput for settings that it cannot be combined with."""

    def next_turn(self) -> Turn | None:
        """Asked when a worker is free. The sweep ends when there is none and nothing runs."""
        while not (waiting := self.pool.waiting()) and self.pool.add_point():
            pass
        return Turn(waiting) if waiting else None

    def stops(self, curve: Curve, epoch: int) -> str | None:
        """The reason why the trial should end after this epoch, if it should."""
        return None
