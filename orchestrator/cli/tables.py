"""Results as terminal tables."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.table import Table

from orchestrator.api.results import SweepResult
from orchestrator.cli.call import Call
from orchestrator.config.objective import Objective
from orchestrator.config.space import label
from orchestrator.redact import redact_text
from orchestrator.sweeps.ranking import Standing
from orchestrator.trees import as_text
from orchestrator.trial.summary import Trial

_LONGEST_UNBROKEN = 11
_NUMERIC = re.compile(r"[-+\d.,e± ]*")


def cell(value: object) -> str:
    if isinstance(value, float):
        return format(value, ".4g" if abs(value) < 1e4 else ",.0f" if abs(value) < 1e9 else ".3g")
    text = "" if value is None else redact_text(as_text(value))
    # Control characters in users' text must not reach the terminal.
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= 60 else text[:57] + "..."


def table(rows: Sequence[Mapping[str, object]]) -> Table:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        numeric = all(_NUMERIC.fullmatch(cell(row.get(column))) for row in rows)
        # In a narrow terminal headers and text may fold, but never a number or an id.
        words = [word for row in rows for word in cell(row.get(column)).split()]
        result.add_column(
            column,
            justify="right" if numeric else "left",
            overflow="fold",
            min_width=min(max(map(len, words), default=1), _LONGEST_UNBROKEN),
        )
    for row in rows:
        result.add_row(*(cell(row.get(column)) for column in columns))
    return result


def tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())


def trial_status(trial: Trial, unended: str) -> str:
    return trial.outcome.status if trial.outcome else unended


def leaderboard(standings: Sequence[Standing], objective: Objective, unended: str) -> Table:
    """A row per configuration. `run` is its best trial."""
    repeated = any(len(standing.trials) > 1 for standing in standings)
    confirmed = any(standing.confirmed for standing in standings)
    rows = []
    for place, standing in enumerate(standings, 1):
        best = standing.trials[0]
        statuses = [trial_status(trial, unended) for trial in standing.trials]
        row: dict[str, object] = {"#": place, "run": best.folder.id, **best.params}
        found = standing.search
        row[objective.metric] = found and (str(found) if repeated else found.mean)
        if confirmed:
            row["fresh seeds"] = standing.confirmed and str(standing.confirmed)
        row["epochs"] = max(len(trial.history) for trial in standing.trials)
        rows.append(row | {"status": tally(statuses) if len(set(statuses)) > 1 else statuses[0]})
    swept = dict.fromkeys(key for standing in standings for key in standing.trials[0].params)
    return table([dict.fromkeys(["#", "run", *swept]) | row for row in rows])


def say_conclusion(call: Call, result: SweepResult) -> None:
    if result.lineage:
        call.say("\nHow the winner was trained:")
        for stage in result.lineage:
            epochs = f"epochs {stage.first_epoch}-{stage.last_epoch}"
            call.say(f"  {epochs:<14} {stage.run}  {label(stage.params)}")
    call.say(f"\n{result.verdict}")
