"""Searchers choose which configurations to train. Each module here registers one."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from orchestrator.config.space import Point, Space
from orchestrator.schema import Registry


@dataclass(eq=False)
class Curve:
    """One trial's learning curve so far."""

    number: int
    # The objective after each epoch, with the sign that makes higher better.
    scores: list[float] = field(default_factory=list)
    # What the trial ranks by: the score of its best epoch.
    best: float = -math.inf
    # A trial waits before its first turn and while it is paused. A broken one diverged or failed.
    state: Literal["waiting", "running", "ended", "broken"] = "waiting"

    @property
    def epochs(self) -> int:
        return len(self.scores)


@dataclass(eq=False)
class Observation:
    """One configuration, with a curve for each of its seeds."""

    params: Point
    curves: list[Curve] = field(default_factory=list)

    @property
    def pending(self) -> bool:
        """A result is on its way."""
        return any(
            curve.state == "running" or (curve.state == "waiting" and not curve.scores)
            for curve in self.curves
        )

    @property
    def broken(self) -> bool:
        return any(curve.state == "broken" for curve in self.curves)

    @property
    def score(self) -> float:
        """The mean of its trials' best scores so far, or minus infinity."""
        scores = [curve.best for curve in self.curves if math.isfinite(curve.best)]
        return statistics.fmean(scores) if scores and not self.broken else -math.inf


@dataclass
class Search:
    """All that a proposal may depend on, so that a resume proposes the same."""

    space: Space
    seed: int
    # In the order in which they were proposed.
    observations: list[Observation] = field(default_factory=list)


class Searcher(ABC):
    # It reads the results, so it is asked for a point only when a worker is free.
    LEARNS: ClassVar[bool] = True
    # It proposes every point of the space, so all are checked first and there is no default limit.
    EXHAUSTIVE: ClassVar[bool] = False

    @abstractmethod
    def propose(self, search: Search) -> Iterator[Point]:
        """Points in order of preference. The first that is new is trained, and none ends it."""


SEARCHERS: Registry[Searcher] = Registry("search", __name__)
