"""Schedulers choose how long each trial trains. Each module here registers one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from orchestrator.config.space import Point, Space
from orchestrator.config.sweep import SweepConfig
from orchestrator.schema import Registry
from orchestrator.sweeps.searchers import SEARCHERS, Curve, Observation, Search


class Pool(ABC):
    """A sweep's configurations as a scheduler sees them, with nothing of folders or workers."""

    def __init__(self, space: Space, settings: SweepConfig) -> None:
        self.settings = settings
        self.searcher = SEARCHERS.named(settings.search, "sweep.search")()
        self.search = Search(space, settings.seed)
        # The sweep has reached a limit, or the searcher has no new point.
        self.closed = self.exhausted = False
        self._live: list[Curve] = []

    def live(self) -> list[Curve]:
        """The trials that have not ended, oldest first."""
        self._live = [curve for curve in self._live if curve.state in ("waiting", "running")]
        return self._live

    def waiting(self) -> list[Curve]:
        return [curve for curve in self.live() if curve.state == "waiting"]

    def add_point(self) -> Observation | None:
        """One more configuration, whose trials then wait. None if there is to be no other."""
        wanted, observations = self.settings.trials, self.search.observations
        if self.closed or self.exhausted or (wanted is not None and len(observations) >= wanted):
            return None
        for params in self.searcher.propose(self.search):
            if (key := self._identity(params)) not in self._taken:
                self._taken.add(key)
                return self._observe(params, self._create(len(observations), params))
        self.exhausted = True
        return None

    def _observe(self, params: Point, curves: list[Curve]) -> Observation:
        self.search.observations.append(observation := Observation(params, curves))
        self._live += curves
        return observation

    @cached_property
    def _taken(self) -> set[str]:
        return {self._identity(seen.params) for seen in self.search.observations}

    def _identity(self, params: Point) -> str:
        """Equal for points that train the same."""
        return repr(params)

    @abstractmethod
    def _create(self, point: int, params: Point) -> list[Curve]:
        """Makes the trials of a configuration."""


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
