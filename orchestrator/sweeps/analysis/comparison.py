"""Configurations side by side: means, 95% intervals and differences, if they can be compared."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.config.objective import Objective
from orchestrator.config.space import Point, label
from orchestrator.errors import BadInput, suggest
from orchestrator.masking import masked
from orchestrator.sweeps.analysis.ranking import Estimate, gaps_by_seed, welch_margin
from orchestrator.sweeps.analysis.rows import Interval, Row
from orchestrator.sweeps.repeats import Repeat
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import Basis
from orchestrator.trees import Tree, as_text, flatten

_HELD_OUT = re.compile(r"(val|valid|validation|eval|dev|test|neg)[_/]")
_HEADLINES = ("err1", "acc", "accuracy", "auc", "perplexity", "rmse")
_NO_SETTINGS = (*OPERATIONAL_KEYS, "seed", "name", "tags", "objective", "as_typed")
# A row had much less tuning if another had this many times as much.
_MUCH_MORE = 3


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
                    "tuning": row.tuning.model_dump(exclude={"params"}),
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
