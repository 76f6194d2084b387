"""Ranks a sweep's configurations by their mean over seeds."""

import math
import statistics
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from orchestrator.config.objective import Objective
from orchestrator.config.space import Point
from orchestrator.trial.summary import Trial


@dataclass(frozen=True)
class Estimate:
    """The objective over seeds, in its own units."""

    values: list[float]
    # The seed that gave each value.
    draws: list[Hashable] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def variance_of_mean(self) -> float:
        return statistics.variance(self.values) / len(self.values)

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% t interval."""
        if len(self.values) < 2:
            return None
        return t95(len(self.values) - 1) * math.sqrt(self.variance_of_mean)

    def __str__(self) -> str:
        return f"{self.mean:.4g}" + ("" if self.margin is None else f" ± {self.margin:.2g}")


@dataclass(frozen=True)
class Standing:
    """One configuration, with its trials best first."""

    trials: list[Trial]
    # None if a trial diverged or failed, or none has a result yet.
    search: Estimate | None
    # From fresh seeds only: those that picked a leader flatter it.
    confirmed: Estimate | None

    @property
    def estimate(self) -> Estimate | None:
        return self.confirmed or self.search

    @property
    def settled(self) -> bool:
        return all(trial.outcome for trial in self.trials)


def rank(trials: Iterable[Trial], objective: Objective, confirm: int = 0) -> list[Standing]:
    """Best first. The top `confirm` are then put in the order that their fresh seeds give."""
    by_point: dict[int, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: trial.info.number):
        by_point.setdefault(trial.info.point, []).append(trial)
    standings = [
        Standing(
            sorted(group, key=lambda trial: -trial.score(objective)),
            _estimate([trial for trial in group if not trial.info.confirms], objective),
            _estimate([trial for trial in group if trial.info.confirms], objective),
        )
        for group in by_point.values()
    ]

    def worth(estimate: Estimate | None) -> float:
        return objective.sign * estimate.mean if estimate else -math.inf

    standings.sort(key=lambda standing: -worth(standing.search))
    leaders = standings[:confirm]
    if all(s.settled for s in leaders):
        leaders.sort(key=lambda s: (any(t.broken for t in s.trials), -worth(s.confirmed)))
    return leaders + standings[confirm:]


def winner(standings: list[Standing], objective: Objective) -> Trial | None:
    """The best trial of the first configuration that has a sound one."""
    leaders = (standing.trials[0] for standing in standings)
    return next((trial for trial in leaders if math.isfinite(trial.score(objective))), None)


def _estimate(trials: list[Trial], objective: Objective) -> Estimate | None:
    scored = [trial for trial in trials if math.isfinite(trial.score(objective))]
    if not scored or any(trial.broken for trial in trials):
        return None
    values = [objective.sign * trial.score(objective) for trial in scored]
    return Estimate(values, [trial.record.config["seed"] for trial in scored])


def t95(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


@dataclass(frozen=True)
class Stage:
    """A stretch of epochs that one trial trained with one set of values."""

    first_epoch: int
    last_epoch: int
    run: str
    params: Point


def lineage(trial: Trial, trials: Iterable[Trial]) -> list[Stage]:
    """How the weights of a trial's best epoch were trained, through every adoption."""
    by_id = {other.folder.id: other for other in trials}
    stages, last = list[Stage](), trial.best_epoch or 0
    while last:
        earlier = [adoption for adoption in trial.info.adoptions if adoption.epoch < last]
        first = earlier[-1].epoch + 1 if earlier else 1
        stages.insert(0, Stage(first, last, trial.folder.id, trial.params_at(last)))
        trial, last = by_id[earlier[-1].donor] if earlier else trial, first - 1
    return stages
