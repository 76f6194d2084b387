"""What searchers and schedulers know of the trials. Higher scores are always better."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.config.space import Point


@dataclass(eq=False)
class Curve:
    """One trial's learning curve so far."""

    number: int
    # The objective after each epoch.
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
