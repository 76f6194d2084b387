"""Ranks a sweep's configurations by their mean over seeds."""

import math
import operator
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.run.stored import StoredRun
from orchestrator.store.migrations import first_direction
from orchestrator.store.runs import Cause
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import Repeat, is_incomplete


@dataclass(frozen=True)
class Estimate:
    """The objective over seeds, in its own units."""

    values: list[float]
    # The one that gave each value.
    repeats: list[Repeat] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def independent(self) -> "Estimate":
        """With one value for each of several folds, since the seeds of a fold share its data."""
        if len({repeat.fold for repeat in self.repeats}) < 2:
            return self
        folds: dict[Repeat, list[float]] = {}
        for repeat, value in zip(self.repeats, self.values, strict=True):
            folds.setdefault(Repeat(fold=repeat.fold), []).append(value)
        return Estimate([statistics.fmean(each) for each in folds.values()], list(folds))

    @property
    def count(self) -> int:
        return len(self.independent.values)

    @property
    def variance_of_mean(self) -> float:
        return statistics.variance(self.independent.values) / self.count

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% t interval."""
        if self.count < 2:
            return None
        return t95(self.count - 1) * math.sqrt(self.variance_of_mean)

    def __str__(self) -> str:
        return f"{self.mean:.4g}" + ("" if self.margin is None else f" ± {self.margin:.2g}")


@dataclass(frozen=True)
class RankedConfig:
    """One configuration, with its trials best first."""

    trials: list[StoredRun]
    # None if a trial diverged or failed, or none has a result yet.
    search: Estimate | None
    # From fresh seeds only, once all have trained in full: those that picked a leader flatter it.
    confirmed: Estimate | None
    # The entries of objective.require that one of its trials breaks. It then cannot win.
    unmet: list[str] = field(default_factory=list)
    # The objectives after the first, over the same trials as `search`.
    others: dict[str, Estimate | None] = field(default_factory=dict)
    # Of several objectives: no other is as good in all of them, and better in one.
    on_front: bool = False
    # It lacks a repeat without which its mean is not comparable.
    is_incomplete: bool = False

    @property
    def can_win(self) -> bool:
        return self.search is not None and not (self.unmet or self.is_incomplete)

    @property
    def estimate(self) -> Estimate | None:
        return self.confirmed or self.search

    @property
    def settled(self) -> bool:
        return all(trial.outcome for trial in self.trials)

    def worths(self, objective: Objective) -> list[float]:
        """Its mean in each objective, with the sign that makes higher better."""
        means = zip(objective.each, [self.search, *self.others.values()], strict=True)
        return [part.sign * mean.mean if mean else -math.inf for part, mean in means]


def rank(trials: Iterable[StoredRun], objective: Objective, confirm: int = 0) -> list[RankedConfig]:
    """Best first. The top `confirm` are then put in the order that their fresh seeds give."""
    by_point: dict[int, list[StoredRun]] = {}
    for trial in sorted(trials, key=lambda trial: trial.info.number):
        by_point.setdefault(trial.info.point, []).append(trial)
    leaderboard = [_ranked_config(group, objective) for group in by_point.values()]

    def worth(estimate: Estimate | None) -> float:
        return objective.sign * estimate.mean if estimate else -math.inf

    eligible = [s.search for s in leaderboard if s.search and s.can_win]
    fullest = max(eligible, key=lambda e: (len(e.values), worth(e)), default=None)

    def worths(ranked: RankedConfig) -> list[float]:
        first, *others = ranked.worths(objective)
        return [first - objective.sign * _luck(ranked.search, fullest), *others]

    leaderboard.sort(key=lambda s: (not s.can_win, [-value for value in worths(s)]))
    front: list[list[float]] = []
    # In this order, only an earlier one can beat a later one.
    for place, ranked in enumerate(leaderboard if objective.others else ()):
        own = worths(ranked)
        beaten = any(other != own and all(map(operator.ge, other, own)) for other in front)
        if ranked.can_win and all(ranked.others.values()) and not beaten:
            leaderboard[place] = replace(ranked, on_front=True)
            front.append(own)
    leaders = leaderboard[:confirm]
    cut_short = any(t.info.confirms and t.cut_short for s in leaders for t in s.trials)
    if all(s.settled for s in leaders) and not cut_short:
        leaders.sort(
            key=lambda s: (not s.can_win, any(t.broken for t in s.trials), -worth(s.confirmed))
        )
    return leaders + leaderboard[confirm:]


def _luck(estimate: Estimate | None, fullest: Estimate | None) -> float:
    """How far the seeds of one that lacks some lie above the mean, judged by one that has more."""
    if not (estimate and fullest and set(estimate.repeats) < set(fullest.repeats)):
        return 0
    by_repeat = dict(zip(fullest.repeats, fullest.values, strict=True))
    return statistics.fmean(by_repeat[repeat] for repeat in estimate.repeats) - fullest.mean


def _ranked_config(trials: list[StoredRun], objective: Objective) -> RankedConfig:
    searching = [trial for trial in trials if not trial.info.confirms]
    fresh = [trial for trial in trials if trial.info.confirms]
    judged = [t.metrics for t in trials if t.history and not t.broken] if objective.require else []
    is_partial = is_incomplete(fresh, objective) or any(trial.cut_short for trial in fresh)
    return RankedConfig(
        sorted(trials, key=lambda trial: -trial.score(objective)),
        _estimate(searching, objective),
        None if is_partial else _estimate(fresh, objective),
        unmet=list(dict.fromkeys(text for metrics in judged for text in objective.unmet(metrics))),
        others={part.metric: _estimate(searching, part) for part in objective.each[1:]},
        is_incomplete=is_incomplete(searching, objective),
    )


def budget_to_confirm(trials: list[StoredRun], settings: SweepConfig) -> int:
    """The sweep.budget_epochs that covers the search so far and `settings.confirm` too."""
    searching = [trial for trial in trials if not trial.info.confirms]
    spent = sum(len(t.history) - (t.info.reused.epochs if t.info.reused else 0) for t in searching)
    return spent + settings.confirmations * max((len(t.history) for t in trials), default=0)


def winner(leaderboard: list[RankedConfig], objective: Objective) -> StoredRun | None:
    """The best trial of the first configuration that has a sound one, and breaks no requirement."""
    if why_no_winner(leaderboard, objective):
        return None
    leaders = (ranked.trials[0] for ranked in leaderboard if not ranked.unmet)
    return next((trial for trial in leaders if math.isfinite(trial.score(objective))), None)


def why_no_winner(leaderboard: list[RankedConfig], objective: Objective) -> str | None:
    """Where the first row is known not to be the best."""
    if _only_pruned_are_left(leaderboard):
        return (
            "the only trials left were pruned in favour of ones that then failed or diverged. "
            "Mend the cause, or sweep again with sweep.scheduler=none."
        )
    if _kept_worst_epochs(leaderboard, objective):
        return (
            f"this sweep was stored by a release that was not {objective.of_epochs.describe()}, "
            "so its trials kept their worst epochs. Run it again."
        )
    return None


def _kept_worst_epochs(leaderboard: list[RankedConfig], objective: Objective) -> bool:
    at, objective = objective.at, objective.of_epochs
    if at == "last" or first_direction(objective.metric) == objective.direction:
        return False
    return any(
        objective.score(line) > objective.score(trial.history[trial.best_epoch - 1])
        for ranked in leaderboard
        for trial in ranked.trials
        if trial.record.format_version == 1 and trial.best_epoch and not trial.broken
        if kept_its_values(trial.record)
        for line in trial.history
    )


def _only_pruned_are_left(leaderboard: list[RankedConfig]) -> bool:
    """They gave way to trials that then broke, and so are the worst that were tried."""
    trials = [trial for ranked in leaderboard for trial in ranked.trials]
    sound = [trial for trial in trials if trial.history and not trial.broken]
    if not sound or any(t.cause not in (Cause.PRUNED, Cause.NOT_PROMOTED) for t in sound):
        return False
    furthest = max(len(trial.history) for trial in sound)
    return any(trial.broken and len(trial.history) >= furthest for trial in trials)


def _estimate(trials: list[StoredRun], objective: Objective) -> Estimate | None:
    scored = [trial for trial in trials if math.isfinite(trial.score(objective))]
    if not scored or any(trial.broken for trial in trials):
        return None
    values = [objective.sign * trial.score(objective) for trial in scored]
    return Estimate(values, [Repeat.of(trial) for trial in scored])


def gaps_by_seed(first: Estimate, second: Estimate) -> Estimate:
    """What a seed does to both configurations alike cancels out."""
    other = dict(zip(second.repeats, second.values, strict=True))
    own = zip(first.repeats, first.values, strict=True)
    gaps = {repeat: value - other[repeat] for repeat, value in own if repeat in other}
    return Estimate(list(gaps.values()), list(gaps))


def welch_margin(first: Estimate, second: Estimate) -> float:
    variance = first.variance_of_mean + second.variance_of_mean
    if variance == 0:
        return 0.0
    spread = sum((e.variance_of_mean / variance) ** 2 / (e.count - 1) for e in (first, second))
    return t95(1 / spread) * math.sqrt(variance)


def t95(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))
