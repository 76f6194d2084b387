"""The top of a live sweep's leaderboard, at a cost that does not grow with its trials.

A new leader moves every other rank, so only a first page of them is kept up to date. All the
ranks are logged, by the sweep's own ranking, once it is at rest.
"""

import math
import statistics
from bisect import bisect_left, insort
from typing import NamedTuple

from orchestrator.config.objective import Objective
from orchestrator.run.stored import StoredRun

# MLflow's table loads so many rows at first.
PAGE = 100
# Of two points at one step, MLflow shows the later. These stay before the time of the trials'
# last report, which the final ones have.
_EARLIER_SECONDS = 0.5


class _Result(NamedTuple):
    mlflow_run: str
    # Higher is better.
    score: float
    confirms: bool
    broken: bool
    unmet: bool


class _Place(NamedTuple):
    """Sorts as the leaderboard does."""

    cannot_win: bool
    cost: float
    point: int


class LiveRanks:
    def __init__(self, objective: Objective, is_repeated: bool) -> None:
        self.objective, self._is_repeated = objective, is_repeated
        # By point, and then by the trial's number.
        self._results: dict[int, dict[int, _Result]] = {}
        self._places: dict[int, _Place] = {}
        self._order: list[_Place] = []
        # The points that were on the page, and what each MLflow run has been given.
        self._page: set[int] = set()
        self._logged: dict[str, dict[str, float]] = {}
        self._reported = self.time = 0.0

    def update(self, trial: StoredRun, mlflow_run: str) -> None:
        info, objective = trial.info, self.objective
        results = self._results.setdefault(info.point, {})
        unmet = bool(trial.history and objective.unmet(trial.metrics))
        score = trial.score(objective)
        results[info.number] = _Result(mlflow_run, score, info.confirms, trial.broken, unmet)
        if trial.history:
            self._reported = max(self._reported, trial.history[-1]["time"])
        if old := self._places.pop(info.point, None):
            del self._order[bisect_left(self._order, old)]
        searching = [result for result in results.values() if not result.confirms]
        scores = [result.score for result in searching if math.isfinite(result.score)]
        broken = any(result.broken for result in searching)
        if scores or broken:
            cost = math.inf if broken else -statistics.fmean(scores)
            cannot_win = broken or any(result.unmet for result in results.values())
            self._places[info.point] = place = _Place(cannot_win, cost, info.point)
            insort(self._order, place)

    @property
    def best(self) -> float | None:
        """The leader's mean, in the objective's own units."""
        return self._mean(self._order[0]) if self._order and not self._order[0].cannot_win else None

    def changes(self) -> dict[str, dict[str, float]]:
        """The metrics that are due, by MLflow's run id. They are to be logged at `time`."""
        due = {}
        # One that has left the page must not keep a rank on it.
        for point in (self._page | self._first_page()) & self._places.keys():
            place = self._places[point]
            columns = {"rank": bisect_left(self._order, place) + 1.0}
            if self._is_repeated:
                columns[f"mean_{self.objective.metric}"] = self._mean(place)
            for result in self._results[point].values():
                if repr(self._logged.get(result.mlflow_run)) != repr(columns):
                    due[result.mlflow_run] = columns
        if due:
            self.time = max(self._reported - _EARLIER_SECONDS, self.time + 0.002)
        return due

    def mark_logged(self, changes: dict[str, dict[str, float]]) -> None:
        self._logged |= changes
        self._page = self._first_page()

    def _first_page(self) -> set[int]:
        points, rows = set[int](), 0
        for place in self._order[:PAGE]:
            if rows < PAGE:
                points.add(place.point)
                rows += len(self._results[place.point])
        return points

    def _mean(self, place: _Place) -> float:
        return -self.objective.sign * place.cost if math.isfinite(place.cost) else math.nan
