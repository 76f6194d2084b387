"""What is shown while a sweep trains: live in a terminal, and a line now and then in a log."""

import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice

from rich.console import Group
from rich.live import Live
from rich.text import Text

from orchestrator.cli.call import Call
from orchestrator.cli.tables import cell, table
from orchestrator.config.space import label
from orchestrator.redact import printable
from orchestrator.run.events import EpochSaved, Event, Progress, RunEnded
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import RunFolder
from orchestrator.sweeps.analysis.leaderboard import counts_text, entries, fate, table_rows
from orchestrator.sweeps.analysis.ranking import RankedConfig
from orchestrator.sweeps.study import Study

_LEADERS = _MOST_RUNNING = 5
_REDRAW_SECONDS, _LOG_SECONDS = 0.5, 30.0
# Ranking thousands of trials must not take the driver more than a twentieth of its time.
_PAUSE_PER_DRAWING = 20
_MOST_POINTS_COUNTED = 100_000


class SweepProgress:
    def __init__(self, call: Call, study: Study, stack: ExitStack) -> None:
        self._call, self._study, self._metric = call, study, study.config.objective.metric
        self._total = _planned_trials(study)
        self._earlier_seconds, self._began = study.folder.record().seconds, time.monotonic()
        # The time and the share done at the first event, after Ray has started.
        self._first: tuple[float, float] | None = None
        self._due = self._began + (0 if call.console.is_terminal else _LOG_SECONDS)
        self._has_spoken = False
        # The trials that have been heard from, the latest last, and how far their epoch is.
        self._heard: dict[RunFolder, str] = {}
        self._live = None
        if call.console.is_terminal:
            live = Live(self._status([]), console=call.console, transient=True, auto_refresh=False)
            self._live = stack.enter_context(live)
            live.refresh()

    def show(self, event: Event) -> None:
        if isinstance(event, Progress | EpochSaved | RunEnded):
            self._heard.pop(event.run, None)
        if isinstance(event, Progress):
            self._heard[event.run] = f" + {event.done / max(event.total, 1):.0%}"
        elif isinstance(event, EpochSaved):
            self._heard[event.run] = ""
        elif isinstance(event, RunEnded):
            self._say_end(self._study.trials[event.run])
        now = time.monotonic()
        self._first = self._first or (now, self._share_done())
        first_end = isinstance(event, RunEnded) and not self._has_spoken
        if now < self._due and not first_end:
            return
        self._has_spoken = True
        leaderboard = self._study.leaderboard()
        if self._live:
            self._live.update(self._picture(leaderboard), refresh=True)
        else:
            running = ", ".join(trial.folder.id for trial in self._running())
            self._call.say(self._status(leaderboard) + f"; running {running}" * bool(running))
        pause = _REDRAW_SECONDS if self._live else _LOG_SECONDS
        self._due = now + max(pause, _PAUSE_PER_DRAWING * (time.monotonic() - now))

    def _say_end(self, trial: StoredRun) -> None:
        if trial.outcome and (trial.broken or not self._live):
            value = cell(trial.metrics.get(self._metric))
            score = f"  {self._metric} {value}" if value else ""
            reason = f" ({trial.outcome.reason})" if trial.outcome.reason else ""
            self._call.say(
                f"trial {trial.folder.id}  {printable(trial.record.name[:200])}{score}  "
                f"{trial.outcome.status} after {len(trial.history)} epoch(s){reason}"
            )

    def _running(self) -> list[StoredRun]:
        """A paused trial is not running, and one that waits for a worker has not been heard."""
        curves, trials = self._study.curves, self._study.trials
        running = (trials[run] for run in reversed(self._heard) if curves[run].state == "running")
        return sorted(islice(running, _MOST_RUNNING), key=lambda trial: trial.info.number)

    def _picture(self, leaderboard: list[RankedConfig]) -> Group:
        leaders = [ranked for ranked in leaderboard[:_LEADERS] if ranked.search]
        rows, _ = table_rows(
            entries(leaders, "running"), self._metric, self._study.config.objective.at
        )
        epochs = self._study.config.epochs
        running = [
            f"running {trial.folder.id}  {len(trial.history)}{f'/{epochs}' * bool(epochs)} epochs"
            f"{self._heard[trial.folder]}  {printable(label(trial.params))}"
            for trial in self._running()
        ]
        lines = [Text(line, no_wrap=True, overflow="ellipsis") for line in running]
        status = Text(self._status(leaderboard), "bold")
        return Group(table(rows), Text(), *lines, status) if rows else Group(*lines, status)

    def _status(self, leaderboard: list[RankedConfig]) -> str:
        trials = self._study.trials.values()
        ended = Counter(fate(trial, "") for trial in trials if trial.outcome)
        total = f" of {max(self._total, len(trials)):,}" if self._total else ""
        parts = [f"{ended.total():,}{total} trials done"]
        if ended.keys() - {"finished"}:
            parts[0] += f" ({counts_text(ended)})"
        if (left := self._seconds_left()) is not None:
            parts.append(f"about {timedelta(seconds=round(left))} left")
        # Until all of its seeds are in, a configuration may lead by luck.
        scored = [ranked for ranked in leaderboard if ranked.can_win]
        repeats = self._study.settings.repeats
        complete = (s for s in scored if s.search and len(s.search.values) >= repeats)
        if best := next(complete, scored[0] if scored else None):
            values = printable(label(best.trials[0].params))[:200]
            parts.append(
                f"best so far {self._metric} {best.estimate}{f' ({values})' * bool(values)}"
            )
        return "; ".join(parts)

    def _share_done(self) -> float:
        trials, epochs = self._study.trials.values(), self._study.config.epochs
        done = sum(1 if t.outcome else len(t.history) / epochs if epochs else 0 for t in trials)
        by_trials = done / max(self._total, len(trials)) if self._total else 0.0
        budget = self._study.config.to_tree()["sweep"].get("budget_epochs")
        return max(by_trials, sum(len(t.history) for t in trials) / budget if budget else 0.0)

    def _seconds_left(self) -> float | None:
        now, estimates = time.monotonic(), []
        if minutes := self._study.settings.max_minutes:
            estimates.append(60 * minutes - self._earlier_seconds - (now - self._began))
        if self._first and (done := self._share_done()) > self._first[1]:
            estimates.append((now - self._first[0]) * (1 - done) / (done - self._first[1]))
        return max(min(estimates), 0) if estimates else None


def _planned_trials(study: Study) -> int:
    """0 if only a budget ends the sweep."""
    settings, space = study.settings, study.search.space
    points = settings.trials or 0
    if space.finite:
        points = sum(1 for _ in islice(space.points(), points or _MOST_POINTS_COUNTED))
    return points * settings.seeds + min(settings.confirm, points) * settings.confirm_seeds
