"""The rows of a comparison: a configuration each, with its runs and how much it was tuned."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, Point
from orchestrator.errors import BadInput, suggest
from orchestrator.masking import masked
from orchestrator.run.stored import StoredRun
from orchestrator.store.folders import Tuning
from orchestrator.sweeps.analysis.leaderboard import counted_trials
from orchestrator.sweeps.analysis.ranking import Estimate, RankedConfig
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import Repeat
from orchestrator.trees import Tree, as_text

_TIMINGS = ("time", "epoch_seconds", "samples_per_second", "gpu_seconds")


@dataclass(frozen=True)
class Interval:
    mean: float | None = None
    # Half its width. None where noise was not measured.
    margin: float | None = None

    def to_json(self) -> Tree:
        mean, margin = self.mean, self.margin
        ends = None if mean is None or margin is None else [mean - margin, mean + margin]
        return {"mean": mean, "interval": ends}


@dataclass(frozen=True)
class Row:
    """One configuration, with the runs whose mean is its score."""

    name: str
    # What a table calls it, unless another row has the same.
    title: str
    # The run or sweep that it comes from.
    source: str
    params: Point
    runs: list[StoredRun]
    tuning: Tuning
    # The scores of the configurations that it was chosen from, on those very runs.
    rivals: list[float] = field(default_factory=list)

    @cached_property
    def measured(self) -> list[StoredRun]:
        """Empty if one broke or a fold is missing: the mean of the others would mislead."""
        if any(run.broken or (self.folds and not run.metrics) for run in self.runs):
            return []
        return [run for run in self.runs if run.metrics]

    @property
    def folds(self) -> int:
        """How many it is a mean over, or 0."""
        count = len({Repeat.of(run).fold for run in self.runs})
        return count if count > 1 else 0

    @cached_property
    def varies(self) -> bool:
        """Whether its runs show their noise. A script may never read its seed."""
        curves = (
            [{k: v for k, v in line.items() if k not in _TIMINGS} for line in run.history]
            for run in self.measured
        )
        return len(set(map(repr, curves))) > 1

    def estimate(self, metric: str) -> Estimate | None:
        each = [run.metrics.get(metric) for run in self.measured]
        values = [value for value in each if value is not None and math.isfinite(value)]
        if not values or len(values) < len(each):
            return None
        return Estimate(values, [Repeat.of(run) for run in self.measured]).independent

    def interval(self, metric: str) -> Interval:
        if (estimate := self.estimate(metric)) is None:
            return Interval()
        return Interval(estimate.mean, estimate.margin if self.varies else None)

    @property
    def epochs(self) -> float:
        return statistics.fmean(len(run.history) for run in self.runs)

    @property
    def seconds(self) -> float | None:
        each = [[line.get("epoch_seconds") or 0 for line in run.history] for run in self.runs]
        return statistics.fmean(map(sum, each)) or None


def tuning_of(leaderboard: Sequence[RankedConfig], earlier: Tuning | None = None) -> Tuning:
    """`earlier` found the settings that this sweep began with. Another seed tunes nothing."""
    epochs = [
        max(len(trial.history) for ranked in same for trial in ranked.trials)
        for same in _by_setting(leaderboard)
    ]
    if earlier is None:
        return Tuning(configurations=len(epochs), epochs=sum(epochs))
    more = sum(epochs) if len(epochs) > 1 else 0
    return Tuning(
        configurations=earlier.configurations + len(epochs) - 1, epochs=earlier.epochs + more
    )


def _by_setting(leaderboard: Sequence[RankedConfig]) -> list[list[RankedConfig]]:
    """A swept `seed` makes no new configuration."""
    groups: dict[object, list[RankedConfig]] = {}
    for ranked in leaderboard:
        info = ranked.trials[0].info
        key = repr(info.params | {"seed": None}) if "seed" in info.params else info.point
        groups.setdefault(key, []).append(ranked)
    return list(groups.values())


def best_of(
    leaderboard: Sequence[RankedConfig], objective: Objective
) -> tuple[Point, list[StoredRun], list[float]]:
    """The leader's values and runs, and the scores of the others if those runs chose it."""
    settings = _by_setting(leaderboard)
    means = [
        statistics.fmean(r.search.mean for r in same if r.search)
        if all(r.can_win for r in same)
        else None
        for same in settings
    ]
    best = 0
    if any(len(same) > 1 for same in settings):  # The leaderboard begins with the luckiest seed.
        worths = [-math.inf if mean is None else objective.sign * mean for mean in means]
        best = worths.index(max(worths))
    runs = [trial for ranked in settings[best] for trial in counted_trials(ranked) or ranked.trials]
    params = runs[0].params
    if len(settings[best]) > 1:
        params = {key: value for key, value in params.items() if key != "seed"}
    others = [mean for index, mean in enumerate(means) if index != best and mean is not None]
    return params, runs, [] if all(run.info.confirms for run in runs) else others


def rows_by(
    key: str,
    source: str,
    leaderboard: Sequence[RankedConfig],
    space: Sequence[Dimension],
    objective: Objective,
) -> list[Row]:
    """A row for each value, in the order in which they were given."""
    if (dimension := next((d for d in space if d.key == key), None)) is None:
        keys = [d.key for d in space]
        hint = suggest(key, keys) if keys else "It has only one configuration."
        raise BadInput(f"--by {key}: sweep {source} does not vary that key. {hint}")
    if not all(kept_its_values(t.record) for ranked in leaderboard for t in ranked.trials):
        raise BadInput(f"--by {key}: the trials of {source} changed their values as they trained.")
    groups: dict[str, list[RankedConfig]] = {as_text(v): [] for v in dimension.choices or ()}
    having = [ranked for ranked in leaderboard if key in ranked.trials[0].params]
    if dimension.choices is None:
        having.sort(key=lambda ranked: ranked.trials[0].params[key])
    for ranked in having:
        groups.setdefault(as_text(ranked.trials[0].params[key]), []).append(ranked)
    rows = []
    for value, group in groups.items():
        if group:
            params, runs, rivals = best_of(group, objective)
            title = as_text(masked({key: value})[key])
            rows.append(
                Row(f"{key}={title}", title, source, params, runs, tuning_of(group), rivals)
            )
    return rows
