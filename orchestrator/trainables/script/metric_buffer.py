"""Which of a command's values belong to which report."""

import math
import re
import threading
import time
from collections import deque

from orchestrator.errors import OrchestratorError
from orchestrator.run.recorder import Metrics
from orchestrator.trainables.script.config import REPORTED_STEP

MAX_REPORTS = 100_000
_MAX_NAMES = 1000
# How long the first report waits to see which metrics follow the objective.
_GRACE_SECONDS = 2
# After a validation, these come from the next epoch's training.
_OF_TRAINING = re.compile(r"(?i).*train.*|loss|lr|learning_rate|epoch_?")


class MetricBuffer:
    """Holds values until the objective is among them, and then waits for trailing metrics.

    Those come just after the objective, as an accuracy on the next line does.
    """

    def __init__(self, objective: str, names: set[str]) -> None:
        """`names` has all the metrics that may come, or none if they are not known."""
        self._objective = objective
        self._may_trail = {
            name for name in names - {REPORTED_STEP} if not _OF_TRAINING.fullmatch(name)
        }
        self._names_are_known = objective in names
        self.waiting: deque[Metrics] = deque()
        self.count = 0
        # What has come since the last report.
        self.values: Metrics = {}
        self._late: Metrics = {}
        self._first: Metrics = {}
        self._last: Metrics = {}
        self._trailing: set[str] = set()
        self._is_held = False
        self._since, self._deadline = time.monotonic(), math.inf
        # The command's reader adds, and the worker releases.
        self._lock = threading.RLock()

    @property
    def after_the_last(self) -> Metrics:
        return self._late | self.values

    @property
    def recorded_late(self) -> list[str]:
        """At the end: metrics that each went to the report after their own."""
        shifted = self.values.keys() & self._last.keys() - self._first.keys() - {REPORTED_STEP}
        return sorted(name for name in shifted if not _OF_TRAINING.fullmatch(name))

    def add(self, values: Metrics) -> bool:
        """Returns whether they had the objective."""
        with self._lock:
            self.release_if_due()
            if self._trails(values):
                self._trailing |= values.keys() - self._last.keys()
                (self._last if self._is_held else self._late).update(values)
            else:
                self.release()
                self.values |= values
            if max(map(len, (self.values, self._last, self._late))) > _MAX_NAMES:
                raise OrchestratorError(f"The command reported more than {_MAX_NAMES:,} metrics.")
            if has_objective := self._objective in values:
                self._begin_report()
            self.release_if_due()
            return has_objective

    def release_if_due(self) -> None:
        with self._lock:
            if self.count == 1:
                has_all = self._names_are_known and self._may_trail <= self._last.keys()
            else:
                has_all = self._trailing <= self._last.keys()
            if has_all or time.monotonic() > self._deadline:
                self.release()

    def release(self) -> None:
        with self._lock:
            if self._is_held:
                self._is_held = False
                self.waiting.append(dict(self._last))

    def _trails(self, values: Metrics) -> bool:
        if self._objective in values or not self.count:
            return False
        if REPORTED_STEP in values:
            return values[REPORTED_STEP] == self._last.get(REPORTED_STEP)
        if not self._is_held or values.keys() & self._last.keys():
            return False
        if self.count == 1:
            return not all(map(_OF_TRAINING.fullmatch, values))
        return bool(values.keys() & self._trailing)

    def _begin_report(self) -> None:
        if self.count == MAX_REPORTS:
            raise OrchestratorError(
                f"The command made more than {MAX_REPORTS:,} reports. Match or report the "
                "objective once for each validation."
            )
        now = time.monotonic()
        self._last = self.values
        self._last.setdefault("epoch_seconds", now - self._since)
        self._first = self._first or self._last
        self._deadline = math.inf if self.count else now + _GRACE_SECONDS
        self.values, self._late, self._since, self._is_held = {}, {}, now, True
        self.count += 1
