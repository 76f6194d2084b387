"""Configurations side by side: means, 95% intervals and differences, if they can be compared."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, Point, label
from orchestrator.errors import BadInput, suggest
from orchestrator.masking import masked
from orchestrator.run.stored import StoredRun
from orchestrator.store.folders import Tuning
from orchestrator.sweeps.analysis.leaderboard import counted_trials
from orchestrator.sweeps.analysis.ranking import Estimate, RankedConfig, gaps_by_seed, welch_margin
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import Repeat
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import Basis
from orchestrator.trees import Tree, as_text, flatten

_HELD_OUT = re.compile(r"(val|valid|validation|eval|dev|test|neg)[_/]")
_HEADLINES = ("err1", "acc", "accuracy", "auc", "perplexity", "rmse")
_NO_SETTINGS = (*OPERATIONAL_KEYS, "seed", "name", "tags", "objective", "as_typed")
_TIMINGS = ("time", "epoch_seconds", "samples_per_second", "gpu_seconds")
# A row had much less tuning if another had this many times as much.
_MUCH_MORE = 3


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
        found = Estimate(values, [Repeat.of(run) for run in self.measured])
        # The seeds of a fold share its data, so they are not independent.
        return _by_fold(found) if self.folds else found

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


class Comparison:
    """Refuses rows whose data or measure differ."""

    def __init__(self, rows: list[Row], metrics: Sequence[str] = (), by: str | None = None) -> None:
        if not any(row.measured for row in rows):
            raise BadInput("There is nothing to compare: no row has a result from all of its runs.")
        self.rows, self.by = rows, by
        titles = [row.title for row in rows]
        self.titles = [row.title if titles.count(row.title) == 1 else row.name for row in rows]
        # As sentences call them.
        self.named = [(r.name if by else t, r) for t, r in zip(self.titles, rows, strict=True)]
        self.notes: list[str] = []
        # Why a metric does not mean the same in all rows.
        self._unlike: dict[str, str] = {}
        self.objective = self._shared_objective()
        self._check_data()
        self.metrics = self._chosen(metrics)
        # A table for people has no room for all of them.
        self.shown = self.metrics if metrics else self._headlines()
        self.notes += [*self._about_runs(), *self._about_tuning()]

    def difference(self, row: Row, metric: str) -> Interval | None:
        """From the first row."""
        if row is self.rows[0]:
            return None
        own, first = row.estimate(metric), self.rows[0].estimate(metric)
        if own is None or first is None:
            return Interval()
        if not (row.varies and self.rows[0].varies):
            return Interval(own.mean - first.mean)
        if paired := _paired(own, first):
            return Interval(paired.mean, paired.margin)
        return Interval(own.mean - first.mean, welch_margin(own, first))

    def pairs(self, row: Row) -> int:
        """How many seeds or folds its difference is paired over."""
        own, first = (each.estimate(self.objective.metric) for each in (row, self.rows[0]))
        paired = _paired(own, first) if own and first and row is not self.rows[0] else None
        return len(paired.values) if paired else 0

    @cached_property
    def settings(self) -> list[Point]:
        """Each row's swept values, and whatever else sets it apart."""
        configs = [_settings(row.runs[0].record.config) for row in self.rows]
        keys = dict.fromkeys(key for config in configs for key in config)
        differing = [key for key in keys if len({as_text(c.get(key)) for c in configs}) > 1]
        return [
            masked(row.params | {k: config[k] for k in differing if k in config and not self.by})
            for row, config in zip(self.rows, configs, strict=True)
        ]

    def to_json(self) -> Tree:
        metric, rows = self.objective.metric, []
        for row, settings in zip(self.rows, self.settings, strict=True):
            differences = {name: self.difference(row, name) for name in (metric, *self.metrics)}
            gap = {name: found.to_json() for name, found in differences.items() if found}
            rows.append(
                {
                    "name": row.name,
                    "source": row.source,
                    "params": masked(row.params) or settings,
                    "n": len(row.measured),
                    "metrics": {name: row.interval(name).to_json() for name in self.metrics},
                    "difference": gap.get(metric),
                    "differences": gap or None,
                    "pairs": self.pairs(row),
                    "epochs": row.epochs,
                    "seconds": row.seconds,
                    "tuning": row.tuning.model_dump(),
                    "runs": [run.folder.id for run in row.runs],
                }
            )
        objective = {"metric": metric, "mode": self.objective.direction}
        return {"objective": objective, "by": self.by, "rows": rows, "notes": self.notes}

    def _shared_objective(self) -> Objective:
        first, *others = (Objective.parse(r.runs[0].record.config["objective"]) for r in self.rows)
        for row, other in zip(self.rows[1:], others, strict=True):
            if differs := _differences(_measure(first), _measure(other)):
                raise self._refusal(row, f"were not judged by the same measure ({differs})")
        return first

    def _check_data(self) -> None:
        known = [(row, basis) for row in self.rows if (basis := _basis(row))]
        if len(self.rows) > 1 and any(row.measured and not _basis(row) for row in self.rows):
            self.notes.append("Code that loads its own data is not checked for using the same.")
        for row, other in known[1:]:
            first_row, first = known[0]
            folds = [{"sweep.folds": each.folds or None} for each in (first_row, row)]
            if differs := _differences(*folds) or _differences(first.split, other.split):
                raise self._refusal(row, f"hold out different data ({differs})", first_row)
            if first.fingerprint != other.fingerprint:
                source = _differences(first.source, other.source)
                prepared = _differences(first.preparation, other.preparation)
                if source or not prepared:
                    why = source or "the files changed between them, or were read differently"
                    raise self._refusal(row, f"have different data ({why})", first_row)
                self.notes.append(
                    f"{row.name} reads the same files as {first_row.name} in another way "
                    f"({prepared}), so a change in those files would go unnoticed."
                )
            for name in first.measures.keys() | other.measures.keys():
                mine, theirs = first.measures.get(name), other.measures.get(name)
                if mine and theirs and (differs := _differences(mine, theirs)):
                    self._unlike[name] = str(
                        self._refusal(row, f"measure {name} differently ({differs})", first_row)
                    )

    def _refusal(self, row: Row, fault: str, first: Row | None = None) -> BadInput:
        names = f"{(first or self.rows[0]).name} and {row.name}"
        return BadInput(f"{names} {fault}, so their scores cannot be compared.")

    def _chosen(self, wanted: Sequence[str]) -> list[str]:
        recorded = {n: None for row in self.rows for run in row.measured for n in run.metrics}
        for name in wanted:
            if name not in recorded:
                raise BadInput(f"--metrics: no row has '{name}'. {suggest(name, recorded)}")
        for name in (self.objective.metric, *wanted):
            if why := self._unlike.get(_measure_name(name)):
                raise BadInput(why)
        held_out = (n for n in recorded if _HELD_OUT.match(n))
        alike = (name for name in held_out if _measure_name(name) not in self._unlike)
        own = (part.metric for part in self.objective.each)
        return list(dict.fromkeys(wanted or (*own, *alike)))

    def _headlines(self) -> list[str]:
        """The objectives with their test scores, and the task's best-known metric."""
        own = [part.metric for part in self.objective.each]
        present = [_measure_name(name) for name in self.metrics]
        headline = next((name for name in _HEADLINES if name in present), None)
        measures = dict.fromkeys([*map(_measure_name, own), headline])
        # On validation data the objective stands for its measure, as neg_loss does for val_loss.
        return [
            name
            for measure in measures
            for name in self.metrics
            if _measure_name(name) == measure
            and (name in own or name.startswith("test") or measure not in map(_measure_name, own))
            and (name in own or not name.startswith("neg"))
        ]

    def _about_runs(self) -> Iterator[str]:
        for title, row in self.named:
            of_all = f"of its {len(row.runs)} run(s)"
            if broken := sum(run.broken for run in row.runs):
                yield f"{title} has no score: {broken} {of_all} diverged or failed."
            elif short := sum(run.cut_short for run in row.runs):
                yield f"{title} may be underrated: {short} {of_all} did not train to the end."
            if len(row.measured) > 1 and not row.varies:
                yield f"{title} has no interval: its seeds all gave the same numbers."
            unmet = {text for run in row.measured for text in self.objective.unmet(run.metrics)}
            if unmet:
                yield f"{title} breaks objective.require ({', '.join(sorted(unmet))})."

    def _about_tuning(self) -> Iterator[str]:
        rows = self.named
        most_title, most = max(
            rows, key=lambda pair: (pair[1].tuning.configurations, pair[1].tuning.epochs)
        )
        for title, row in rows:
            own, other = row.tuning, most.tuning
            fewer = _MUCH_MORE * own.configurations <= other.configurations
            shorter = other.configurations > 1 and _MUCH_MORE * own.epochs <= other.epochs
            if row is not most and row.measured and (fewer or shorter) and other.epochs:
                yield (
                    f"{title} had much less tuning than {most_title}: {own.configurations} "
                    f"configuration(s) in {own.epochs} epochs, against {other.configurations} in "
                    f"{other.epochs}."
                )
        if chosen := [title for title, row in rows if row.rivals and row.measured]:
            who = "Every row" if len(chosen) == len(rows) > 1 else " and ".join(chosen)
            yield (
                f"{who}: the settings were chosen by these same validation scores, which "
                "therefore flatter them. Test scores, or a retrain on fresh seeds, do not."
            )


def _paired(own: Estimate, first: Estimate) -> Estimate | None:
    """Only over the same seeds or folds: part of them would contradict the rows' means."""
    if set(own.repeats) != set(first.repeats):
        return None
    found = gaps_by_seed(own, first)
    return found if len(found.values) > 1 else None


def _by_fold(estimate: Estimate) -> Estimate:
    values: dict[Repeat, list[float]] = {}
    for repeat, value in zip(estimate.repeats, estimate.values, strict=True):
        values.setdefault(Repeat(fold=repeat.fold), []).append(value)
    return Estimate([statistics.fmean(each) for each in values.values()], list(values))


def _basis(row: Row) -> Basis | None:
    """That of its first fold."""
    run = min(row.measured, key=lambda run: Repeat.of(run).fold or 0, default=None)
    return trainable_of(run.record.config).basis(run) if run else None


def _measure(objective: Objective) -> Tree:
    chosen = {"metric": objective.metric, "mode": objective.direction}
    section = objective.to_tree() | chosen
    return {f"objective.{k}": v for k, v in section.items() if k not in ("require", "declared")}


def _measure_name(metric: str) -> str:
    return re.sub(rf"^(train_|{_HELD_OUT.pattern})", "", metric)


def _differences(first: Tree, second: Tree) -> str:
    """Empty if there are none."""
    keys = [key for key in first | second if first.get(key) != second.get(key)]
    first, second = masked(first), masked(second)
    return "; ".join(
        f"{label({key: first.get(key)})} against {as_text(second.get(key))}" for key in keys[:3]
    )


def _settings(config: Tree) -> Point:
    """A script's parameters keep the names that were typed."""
    flat = flatten({key: value for key, value in config.items() if key not in _NO_SETTINGS})
    return {k.removeprefix("params."): v for k, v in flat.items() if k != "data.fold"}
