"""The configurations of a sweep as a scheduler sees them, with nothing of folders or workers."""

from abc import ABC, abstractmethod
from functools import cached_property

from orchestrator.config.space import Point, Space
from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.curves import Curve, Observation
from orchestrator.sweeps.searchers import SEARCHERS, Search


class Pool(ABC):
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
