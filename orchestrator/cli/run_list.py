"""What `runs` prints."""

import time
from typing import NoReturn

from orchestrator.api.listing import (
    Listed,
    conditions_in,
    ordered,
    selected,
    top_level,
    trials_of,
    with_tagged_trials,
)
from orchestrator.api.queueing import with_obstacle
from orchestrator.api.summaries import summary_of
from orchestrator.cli.call import Call
from orchestrator.cli.tables import print_table, say_conclusion, say_leaderboard
from orchestrator.launch.queue.entries import revive
from orchestrator.masking import masked
from orchestrator.sweeps.analysis.leaderboard import companions, estimate_text
from orchestrator.sweeps.analysis.report.spreadsheet import to_csv
from orchestrator.trees import ABSENT, Tree

_ROWS_IN_A_TERMINAL = 50
_WATCH_SECONDS = 2.0
# For the headers, the notes and the verdict.
_LINES_AROUND_ROWS = 12


class RunList:
    def __init__(self, call: Call, reference: str | None) -> None:
        self._call, self._options = call, call.options
        self._store = call.location().store()
        self._folder = None if reference is None else self._store.find_stored(reference)
        is_limited = call.console.is_terminal and not call.options.all
        self._most = _ROWS_IN_A_TERMINAL if is_limited else None
        self._warned: set[str] = set()

    def watch(self) -> NoReturn:
        """A terminal is redrawn. Elsewhere, the table is printed again whenever it has changed."""
        console, shown = self._call.console, None
        if self._most:
            self._most = max(console.height - _LINES_AROUND_ROWS, 3)
        while True:
            began = time.monotonic()
            with console.capture() as capture:
                self.print()
            if (text := capture.get()) != shown:
                console.clear()
                console.file.write(text + "\n")
                console.file.flush()
                shown = text
            # A large store must not keep a core busy.
            time.sleep(max(_WATCH_SECONDS, 3 * (time.monotonic() - began)))

    def print(self) -> None:
        call, options = self._call, self._options
        revive()
        found = with_obstacle(summary_of(self._folder)) if self._folder else None
        sweep = found if found and "sweep" in found else None
        reordered = options.where or options.tag or options.sort or options.reverse
        if found and "waits_for" in found and not (options.csv or options.json):
            call.say(f"It is queued, and waits for {found['waits_for']}.")
        if sweep and sweep["trials"] and not (reordered or options.csv or options.json):
            say_leaderboard(call, sweep, self._most, "--all shows them.")
            say_conclusion(call, sweep)
            return
        if found:
            everything = trials_of(sweep) if sweep else [Listed(found)]
        else:
            everything = top_level(self._store, self._warn)
            everything = [Listed(with_obstacle(item.summary)) for item in everything]
            everything = with_tagged_trials(everything) if options.tag else everything
        listed = selected(everything, options.where, options.tag)
        listed = ordered(listed, options.sort, options.reverse, sweep)
        if options.json:
            summaries = [item.summary for item in listed]
            call.emit(sweep | {"trials": summaries} if sweep else summaries)
        elif options.csv:
            call.stdout.write(to_csv(masked([item.columns for item in listed])))
        elif listed:
            self._print_table(listed, sweep)
        elif everything:
            call.say(f"None of the {len(everything):,} matches.")
        else:
            call.say(f"No runs in {sweep['dir'] if sweep else self._store.path}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._call.warn(text)

    def _print_table(self, listed: list[Listed], sweep: Tree | None) -> None:
        shown = listed[: self._most]
        conditions = conditions_in(self._options.where)
        asked = [*filter(None, [self._options.sort]), *(c.key for c in conditions)]
        if sweep:
            rows = [_trial_row(item, sweep["objective"]["metric"]) for item in shown]
        else:
            metrics = {item.objective for item in shown}
            rows = [run_row(item, several_objectives=len(metrics) > 1) for item in shown]
        for row, item in zip(rows, shown, strict=True):
            row |= {k: v for k in asked if k not in row and (v := item.value(k)) is not ABSENT}
        print_table(self._call, rows)
        if len(shown) < len(listed):
            self._call.say(
                f"{len(listed) - len(shown):,} more row(s) are left out. --all shows them."
            )
        if any(item.means for item in shown):
            self._call.say("rank, mean_* and fresh_* belong to the run's configuration.", "dim")
        elif any((item.summary.get("score") or {}).get("interval") for item in shown):
            self._call.say("A sweep shows its winner's means over seeds (± 95%).", "dim")


def _trial_row(item: Listed, metric: str) -> Tree:
    metrics = item.summary["metrics"]
    hidden = {*metrics, "name"} - item.summary["params"].keys()
    row = {key: value for key, value in item.columns.items() if key not in hidden}
    row["status"] = "pruned" if item.summary["pruned"] else row["status"]
    return row | {f"best {metric}": metrics.get(metric)} | companions(metrics, metric, test=True)


def run_row(item: Listed, several_objectives: bool) -> Tree:
    summary, metric = item.summary, item.objective
    row = {key: item.columns.get(key) for key in ("run", "name", "created", "status")}
    if "sweep" in summary:
        size, score = f"{len(summary['trials']):,} trials", estimate_text(summary["score"])
    else:
        size, score = f"{summary['epochs']:,} epochs", summary["metrics"].get(metric)
    row["size"] = size
    if "waits_for" in summary:
        row["waits for"] = summary["waits_for"]
    row |= {"metric": metric, "score": score} if several_objectives else {metric: score}
    row |= companions(summary["metrics"], metric, test=True)
    return row | ({"tags": item.columns["tags"]} if summary["tags"] else {})
