"""The `objective` section."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field

from orchestrator.config import directions
from orchestrator.config.directions import Direction
from orchestrator.schema import Config

# Ranking asks for the sign once for every comparison.
_by_name = lru_cache(directions.by_name)


class Objective(Config):
    """Chooses a run's best epoch, and a sweep's best trial."""

    metric: str = "neg_loss"
    mode: Literal["auto", "max", "min"] = "auto"
    # What the user's metrics say of themselves, kept so that reading a run imports none of them.
    declared: dict[str, Direction] = Field(default={}, exclude_if=lambda found: not found)

    def known_direction(self, metric: str) -> Direction | None:
        """Of any metric, whatever `mode` says."""
        return self.declared.get(metric) or _by_name(metric)

    @property
    def direction(self) -> Direction:
        if self.mode != "auto":
            return self.mode
        return self.known_direction(self.metric) or directions.assumed(self.metric)

    @property
    def sign(self) -> int:
        return 1 if self.direction == "max" else -1

    def describe(self) -> str:
        return f"{self.direction}imising {self.metric}"

    def warning(self) -> str | None:
        """What to tell the user before training, if the direction may not be the intended one."""
        known = self.known_direction(self.metric)
        if self.mode == "auto" and known is None:
            return (
                f"WARNING: nothing says whether a higher or a lower {self.metric} is better. This "
                f"is {self.describe()}, which may pick the worst. Say which with "
                "objective.mode=min or objective.mode=max."
            )
        if known and known != self.direction:
            return (
                f"WARNING: objective.mode={self.mode} is {self.describe()}, although "
                f"{'higher' if known == 'max' else 'lower'} is usually better for it."
            )
        return None

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. A metric that was not finite is the worst."""
        value = metrics.get(self.metric)
        return float("-inf") if value is None else self.sign * float(value)
