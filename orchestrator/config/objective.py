"""The `objective` section."""

from collections.abc import Mapping
from typing import Any, Literal

from orchestrator.schema import Config

_LOWER_IS_BETTER = ("loss", "err", "perplexity", "seconds", "mae", "mse")


class Objective(Config):
    """Chooses a run's best epoch, and a sweep's best trial."""

    metric: str = "neg_loss"
    mode: Literal["auto", "max", "min"] = "auto"

    @property
    def sign(self) -> int:
        if self.mode != "auto":
            return 1 if self.mode == "max" else -1
        lower = any(word in self.metric for word in _LOWER_IS_BETTER)
        return -1 if lower and not self.metric.startswith("neg_") else 1

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. A metric that was not finite is the worst."""
        value = metrics.get(self.metric)
        return float("-inf") if value is None else self.sign * float(value)
