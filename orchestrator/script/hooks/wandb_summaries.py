"""`define_metric(summary=...)`, which decides the value by which W&B ranks a run."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase

_KINDS = ("min", "max", "mean", "first", "last")


class Summaries:
    """Makes each report's objective the summary so far. As logged, it becomes NAME.last."""

    def __init__(self, objective: str, direction: str, last_report: dict[str, float]) -> None:
        """`last_report` is that from which a resumed script goes on."""
        self._objective, self._direction = objective, direction
        self._defined: dict[str, list[str]] = {}
        self._value, self._count = last_report.get(objective), int(last_report.get("epoch", 0))

    def define(self, name: str, summary: str | None) -> None:
        if summary:
            kinds = summary.lower().replace("best", self._direction).split(",")
            self._defined[name] = [kind.strip() for kind in kinds if kind.strip() in _KINDS]

    def completed(self, numbers: dict[str, float]) -> dict[str, float]:
        # A sweep file names one of several summaries as in `accuracy.max`.
        name, _, kind = self._objective.rpartition(".")
        kind = self._direction if kind == "best" else kind
        if self._objective in numbers:
            name, kinds = self._objective, self._kinds_of(self._objective)
            kind = self._direction if self._direction in kinds else [*kinds, "last"][0]
            if kind == "last":
                return numbers
            numbers = {**numbers, f"{name}.last": numbers[name]}
        elif name not in numbers or kind not in self._kinds_of(name):
            return numbers
        return {**numbers, self._objective: self._add(numbers[name], kind)}

    def _kinds_of(self, name: str) -> list[str]:
        globs = (kinds for glob, kinds in self._defined.items() if fnmatchcase(name, glob))
        return self._defined.get(name) or next(globs, [])

    def _add(self, value: float, kind: str) -> float:
        before, self._count = self._value, self._count + 1
        if before is not None and math.isfinite(value):
            mean = before + (value - before) / self._count
            kinds = {"min": min(before, value), "max": max(before, value), "mean": mean}
            value = before if kind == "first" else kinds.get(kind, value)
        self._value = value
        return value
