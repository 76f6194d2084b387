"""What a sweep trains next, and what it does about each result."""

import time
from collections import deque
from collections.abc import Iterator

from orchestrator.launch.dispatch import Plan
from orchestrator.store.runs import EpochLine, StopRequest
from orchestrator.sweeps.fusion import frame
from orchestrator.sweeps.schedulers import Turn
from orchestrator.sweeps.study import Study
from orchestrator.trial.events import Assignment, EpochSaved, Event, Job, RunEnded
from orchestrator.trial.summary import Trial

OUT_OF_TIME = "the sweep's time ran out (sweep.max_minutes)"
TARGET_REACHED = "the sweep reached its target (sweep.target)"
# The key of each limit, by the reason that the trials which it stopped give.
LIMITS = {OUT_OF_TIME: "sweep.max_minutes", TARGET_REACHED: "sweep.target"}
_CLOCK_SAVE_SECONDS = 5
_MOST_SET_ASIDE = 256


class SweepPlan(Plan):
    def __init__(self, study: Study) -> None:
        self._study, self._settings = study, study.settings
        self._record = study.folder.record()
        self._began = self._clock_saved = time.monotonic()
        # Trials whose turn has come, each with the epoch at which it pauses.
        self._queue = deque[tuple[Trial, int | None]]()
        self.ended_by: str | None = None
        self._replay()
        self._enqueue(Turn([study.curves[t.folder] for t in self._live() if t.info.confirms]))

    def next_job(self, running: int) -> Job | None:
        self._check_clock()
        if not self._queue and not running:
            for curve in self._study.live():
                curve.state = "waiting"
        if not (self._queue or self._ask() or running or self.ended_by == OUT_OF_TIME):
            self._enqueue(Turn(self._study.add_confirmations()))
        if not self._queue:
            return None
        first, until = self._queue.popleft()
        members = self._stack_around(first, until) if first.info.fused else [first]
        runs = tuple(Assignment(trial.folder, trial.record.config) for trial in members)
        return Job(runs, until, lockstep=self._study.scheduler.STOPS, fused=first.info.fused)

    def observe(self, event: Event) -> None:
        if isinstance(event, EpochSaved):
            trial = self._study.trials[event.run]
            if event.line["epoch"] > len(trial.history) + 1:  # Reports died with their worker.
                trial.history = event.run.history()
            trial.history[event.line["epoch"] - 1 :] = [event.line]
            self._study.update(trial, unchanged=event.line["epoch"] - 1)
            self._judge(trial, event.line)
        elif isinstance(event, RunEnded):
            trial = self._study.trials[event.run]
            trial.outcome, trial.history = event.run.outcome(), event.run.history()
            self._study.update(trial)
            self._study.keep_within_disk_limit()
        self._check_clock()

    def save_clock(self) -> None:
        self._clock_saved = time.monotonic()
        self._record.model_copy(update={"seconds": self._seconds}).write(self._study.folder.path)

    def remarks(self) -> Iterator[str]:
        """What the user should know about how the sweep ended."""
        if self.ended_by:
            yield f"Stopped: {self.ended_by}."
        elif self._study.exhausted and self._settings.trials:
            points = len(self._study.search.observations)
            yield f"The space has only {points} distinct configuration(s)."
        if self._study.removed:
            yield (
                f"Removed the checkpoints of the {self._study.removed} worst trial(s), to stay "
                f"within sweep.max_disk_gb={self._settings.max_disk_gb:g}."
            )

    def _live(self) -> list[Trial]:
        return [trial for trial in self._study.trials.values() if trial.outcome is None]

    def _ask(self) -> bool:
        if turn := self._study.scheduler.next_turn():
            self._enqueue(turn)
        return turn is not None

    def _enqueue(self, turn: Turn) -> None:
        for curve in turn.curves:
            if curve.state == "waiting":
                curve.state = "running"
                self._queue.append((self._study.trial_of[curve], turn.until))

    def _stack_around(self, first: Trial, until: int | None) -> list[Trial]:
        """Takes from the queue the trials that can train as one model with `first`."""
        members, shared = [first], (until, frame(first.record.config))
        others: list[tuple[Trial, int | None]] = []
        while len(members) < self._record.fusion.width and len(others) < _MOST_SET_ASIDE:
            if self._queue:
                trial, pause = self._queue.popleft()
                if trial.info.fused and (pause, frame(trial.record.config)) == shared:
                    members.append(trial)
                else:
                    others.append((trial, pause))
            elif self._study.searcher.LEARNS or not self._ask():
                break
        self._queue.extendleft(reversed(others))
        return members

    def _replay(self) -> None:
        """Judges the epochs from before a resume again, in the order in which they were saved."""
        saved = [(trial, line) for trial in self._study.trials.values() for line in trial.history]
        for trial, line in sorted(saved, key=lambda pair: pair[1]["time"]):
            self._judge(trial, line)
        self._study.keep_within_disk_limit()

    def _judge(self, trial: Trial, line: EpochLine) -> None:
        if trial.info.confirms:
            return
        curve, epoch = self._study.curves[trial.folder], line["epoch"]
        reason = self._study.scheduler.stops(curve, epoch)
        if reason and epoch == curve.epochs and trial.outcome is None:
            StopRequest(reason=reason).write(trial.folder.path)
        target, sign = self._settings.target, self._study.config.objective.sign
        best = curve.scores[line["best_epoch"] - 1]
        if target is not None and best >= sign * target and not self.ended_by:
            self._end(TARGET_REACHED)

    @property
    def _seconds(self) -> float:
        return self._record.seconds + time.monotonic() - self._began

    def _check_clock(self) -> None:
        if time.monotonic() - self._clock_saved > _CLOCK_SAVE_SECONDS:
            self.save_clock()
        minutes = self._settings.max_minutes
        if minutes and self._seconds > 60 * minutes and self.ended_by != OUT_OF_TIME:
            self._end(OUT_OF_TIME)

    def _end(self, reason: str) -> None:
        self.ended_by, self._study.closed = reason, True
        for trial in self._live():
            spared = trial.info.confirms and reason == TARGET_REACHED
            if not spared and StopRequest.read_if_present(trial.folder.path) is None:
                StopRequest(reason=reason).write(trial.folder.path)
