"""The time that a sweep has left, and what its epochs take."""

import math
from collections.abc import Iterable

from orchestrator.store.runs import EpochLine


def training_seconds(lines: Iterable[EpochLine]) -> float:
    return sum(max(line.get("epoch_seconds") or 0.0, 0.0) for line in lines)


class Clock:
    def __init__(self) -> None:
        # Of sweep.max_minutes.
        self.seconds_left = math.inf
        self.workers = 1
        self._first, self._last, self._epochs, self._training = math.inf, -math.inf, 0, 0.0

    def count(self, saved: float, seconds: float) -> None:
        """An epoch that trained for so many seconds, and was saved at that time."""
        self._first, self._last = min(self._first, saved), max(self._last, saved)
        self._epochs += 1
        self._training += seconds

    @property
    def pace(self) -> float | None:
        """How long one worker takes for an epoch, with all that happens between epochs."""
        if self._epochs <= self.workers:
            return None
        return (self._last - self._first) * self.workers / (self._epochs - self.workers)

    @property
    def overhead(self) -> float:
        """The part of the pace that is no training."""
        return max(pace - self._training / self._epochs, 0) if (pace := self.pace) else 0
