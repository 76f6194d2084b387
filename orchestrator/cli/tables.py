"""Results as terminal tables."""

import re
from collections.abc import Mapping, Sequence

from rich import box
from rich.segment import Segment, Segments
from rich.table import Table

from orchestrator.cli.call import Call
from orchestrator.config.space import label
from orchestrator.redact import printable, redact_text
from orchestrator.sweeps.analysis.leaderboard import (
    companions,
    estimate_text,
    number_text,
    table_rows,
)
from orchestrator.trees import Tree, as_text

Row = Mapping[str, object]

_LONGEST_UNBROKEN = 11
_NUMERIC = re.compile(r"[-+\d.,e±% ]*")
# Rich takes a millisecond to lay out a row.
_MOST_ROWS_FOR_RICH = 100


def cell(value: object) -> str:
    if isinstance(value, float):
        return number_text(value)
    text = "" if value is None else printable(redact_text(as_text(value)))
    # The end of a long path or name is often the part that differs.
    return text if len(text) <= 60 else f"{text[:27]}...{text[-30:]}"


def _columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {printable(name): [cell(row.get(name)) for row in rows] for name in names}


def table(rows: Sequence[Row]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = _columns(rows)
    for name, cells in columns.items():
        # In a narrow terminal headers and text may fold, but never a number or an id.
        longest = max((len(word) for text in cells for word in text.split()), default=1)
        result.add_column(
            name,
            justify="right" if all(map(_NUMERIC.fullmatch, cells)) else "left",
            overflow="fold",
            min_width=min(longest, _LONGEST_UNBROKEN),
        )
    for line in zip(*columns.values(), strict=True):
        result.add_row(*line)
    return result


def print_table(call: Call, rows: Sequence[Row]) -> None:
    if len(rows) <= _MOST_ROWS_FOR_RICH:
        call.console.print(table(rows))
        return
    padded = []
    for name, cells in _columns(rows).items():
        width = max(map(len, [name, *cells]))
        pad = str.rjust if all(map(_NUMERIC.fullmatch, cells)) else str.ljust
        padded.append([pad(text, width) for text in (name, "─" * width, *cells)])
    lines = ("  ".join(line).rstrip() for line in zip(*padded, strict=True))
    call.console.print(Segments([Segment("\n".join(lines) + "\n")]), crop=False)


def say_leaderboard(call: Call, sweep: Tree, most: int | None, for_the_rest: str) -> None:
    ranking = sweep["ranking"]
    objective = sweep["objective"]
    rows, note = table_rows(ranking[:most], objective["metric"], objective.get("at", "best"))
    if rows:
        print_table(call, rows)
    if len(rows) < len(ranking):
        call.say(f"{len(ranking) - len(rows):,} more row(s) are left out. {for_the_rest}")
    if note:
        call.say(note, "dim")


def say_conclusion(call: Call, sweep: Tree) -> None:
    if sweep["lineage"]:
        call.say("\nHow the winner was trained:")
        for stage in sweep["lineage"]:
            epochs = f"epochs {stage['first_epoch']}-{stage['last_epoch']}"
            call.say(f"  {epochs:<14} {stage['run']}  {label(stage['params'])}")
    call.say()
    if sweep["score"]:
        metric, seeds = sweep["objective"]["metric"], sweep["score"]["seeds"]
        beside = companions(sweep["metrics"], metric, test=True)
        tested = {k: v for k, v in sweep["metrics"].items() if k.startswith("test_")}
        if not any(name.startswith("test") for name in beside):
            beside |= tested
        scores = [f"{metric} {estimate_text(sweep['score'])}"]
        scores += [f"{name} {cell(value)}" for name, value in beside.items() if value is not None]
        values = label(sweep["best_params"])
        call.say(printable(f"Winner: {values}" if values else "Result:"), "bold")
        of = f"Means of {seeds} runs" if seeds > 1 else f"Run {sweep['best']}"
        call.say(printable(f"  {of}: {', '.join(scores)}"))
        best = next(trial for trial in sweep["trials"] if trial["run"] == sweep["best"])
        # A script's files may hold its last model, and not its best.
        if not best["checkpoints"]["best"] and best["metrics"].get(metric) != sweep["last_score"]:
            last = f"{metric} {cell(sweep['last_score'])}"
            call.say(printable(f"  Its last report: {last}. objective.at=last ranks by that."))
        if sweep["files"]:
            call.say(printable(f"  Its files: {sweep['files']}"))
    call.say(sweep["verdict"])
