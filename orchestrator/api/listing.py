"""`runs`: which runs are listed, with which columns, and in which order."""

import operator
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from orchestrator.api.summaries import summary_of
from orchestrator.config.objective import Objective
from orchestrator.config.parameters import value_at
from orchestrator.errors import BadInput, nearest, suggest
from orchestrator.store.lookup import Store, stored_at
from orchestrator.store.paths import parse_path, read_many
from orchestrator.sweeps.analysis.leaderboard import has_seeds, mean_columns
from orchestrator.trees import ABSENT, Tree, as_text, flatten

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(rf"([^<>=!]+)({'|'.join(_COMPARISONS)})\s*('.*'|\".*\"|[^<>=!]+)")
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d( \d\d(:\d\d)?)?)?)?")


@dataclass
class Listed:
    """One line of a list: a run, a sweep or a trial."""

    summary: Tree
    # What a trial's configuration adds to its own columns, if it has several seeds.
    means: Tree | None = None

    @cached_property
    def columns(self) -> Tree:
        """Those of the CSV. A sweep has its winner's means over seeds."""
        summary = self.summary
        own_id = summary.get("run") or summary["sweep"]
        row = {"run": own_id, "name": summary["name"].removesuffix(f"-{own_id}")}
        own = {key: summary[key] for key in ("status", "epochs", "best_epoch") if key in summary}
        if "params" in summary:
            for key, value in summary["params"].items():
                row[f"params.{key}" if key == "run" or key in own else key] = value
            row["seed"] = summary["seed"]
        else:
            row["created"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["created"]))
        row |= own | (self.means or {})
        if summary["tags"]:
            row["tags"] = " ".join(summary["tags"])
        return row | {key: value for key, value in summary["metrics"].items() if key not in row}

    @cached_property
    def config(self) -> Tree:
        return stored_at(parse_path(self.summary["dir"])).record().config

    @property
    def objective(self) -> str:
        if given := self.summary.get("objective"):
            return str(given["metric"])
        return Objective.parse(self.config["objective"]).metric

    def value(self, key: str) -> Any:
        """A column, or else a key of the config. A sweep has its winner's swept values."""
        if key in self.columns:
            return self.columns[key]
        if key == "pruned":
            return self.summary.get(key, False)
        return self.summary.get("best_params", {}).get(key, value_at(self.config, key))


def top_level(store: Store, notify: Callable[[str], None]) -> list[Listed]:
    """Runs and sweeps, newest first. One that cannot be read is named and left out."""

    def read(folder: Any) -> Listed | None:
        try:
            return Listed(summary_of(folder))
        except BadInput as error:
            notify(str(error))
            return None

    found = filter(None, read_many(read, store.top_level(), store.path))
    return sorted(found, key=lambda listed: -listed.summary["created"])


def trials_of(sweep: Tree) -> list[Listed]:
    """Best first."""
    by_id = {trial["run"]: trial for trial in sweep["trials"]}
    repeated, metric = has_seeds(sweep["ranking"]), sweep["objective"]["metric"]
    return [
        Listed(by_id[run], mean_columns(entry, metric) if repeated else None)
        for entry in sweep["ranking"]
        for run in entry["runs"]
    ]


def with_tagged_trials(listed: Sequence[Listed]) -> list[Listed]:
    """After each sweep come those of its trials that have a tag which it lacks."""
    found = []
    for item in listed:
        trials, shared = item.summary.get("trials", ()), set(item.summary["tags"])
        found += [item, *(Listed(trial) for trial in trials if set(trial["tags"]) - shared)]
    return found


@dataclass(frozen=True)
class Condition:
    key: str
    comparison: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _CONDITION.fullmatch(text.strip())):
            raise BadInput(
                f"--where: '{text}' is no condition. Write a name, one of < <= > >= = != and a "
                "value, in quotes that keep it from the shell: --where 'val_err1<3'."
            )
        condition = cls(found[1].strip(), found[2], found[3].strip("'\""))
        if found[2][0] in "<>" and condition.key != "created" and condition._number is None:
            raise BadInput(f"--where: '{condition.wanted}' in '{text}' is not a number.")
        if condition.key == "created" and not _DATE.fullmatch(condition.wanted):
            raise BadInput(
                f"--where: write the date in '{text}' as 2025-01-31 or 2025-01-31 14:00."
            )
        return condition

    @cached_property
    def _number(self) -> float | None:
        try:
            return float(self.wanted)
        except ValueError:
            return None

    def holds(self, listed: Listed) -> bool:
        value, compare = listed.value(self.key), _COMPARISONS[self.comparison]
        if type(value) in (int, float) and self._number is not None:
            return compare(value, self._number)
        if value is ABSENT or (self.comparison[0] in "<>" and self.key != "created"):
            return False
        if (self.key, self.wanted) == ("status", "pruned") and listed.summary.get("pruned"):
            value = "pruned"
        return compare(as_text(value), self.wanted)


def conditions_in(texts: Sequence[str]) -> list[Condition]:
    return [Condition.parse(part) for text in texts for part in re.split(r"(?i)\s+and\s+", text)]


def selected(listed: Sequence[Listed], where: Sequence[str], tags: Sequence[str]) -> list[Listed]:
    """Those that meet every condition and have every tag."""
    conditions = conditions_in(where)
    for key in (condition.key for condition in conditions) if listed else ():
        in_columns = any(key in item.columns for item in listed)
        if not in_columns and all(item.value(key) is ABSENT for item in listed):
            columns = {column for item in listed for column in item.columns}
            guess = nearest(key, [*columns, *flatten(listed[0].config)])
            raise BadInput(
                f"--where: no run here has '{key}'. {f'Did you mean {guess}? ' * bool(guess)}"
                f"It takes a key of the config, or one of: {', '.join(sorted(columns))}."
            )
    return [
        item
        for item in listed
        if set(tags) <= set(item.summary["tags"]) and all(c.holds(item) for c in conditions)
    ]


def ordered(
    listed: list[Listed], column: str | None, reverse: bool, sweep: Tree | None
) -> list[Listed]:
    """A metric is sorted best first. Rows without the column come last, in either order."""
    if column is None or not listed:
        return listed[::-1] if reverse else listed
    if column not in (columns := {name for item in listed for name in item.columns}):
        raise BadInput(f"--sort: there is no column '{column}'. {suggest(column, columns)}")
    present = [item for item in listed if item.columns.get(column) is not None]
    numeric = all(isinstance(item.columns[column], int | float) for item in present)
    present.sort(
        key=lambda item: item.columns[column] if numeric else str(item.columns[column]),
        reverse=_higher_is_better(column, listed, sweep) != reverse,
    )
    return present + [item for item in listed if item.columns.get(column) is None]


def _higher_is_better(column: str, listed: list[Listed], sweep: Tree | None) -> bool:
    summaries = [sweep] if sweep else [item.summary for item in listed]
    for objective in filter(None, (summary.get("objective") for summary in summaries)):
        if column in (f"{kind}{objective['metric']}" for kind in ("", "mean_", "fresh_")):
            return bool(objective["mode"] == "max")
    if not any(column in item.summary["metrics"] for item in listed):
        return False
    return Objective().known_direction(column) == "max"
