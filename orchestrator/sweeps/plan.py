"""What a sweep trains next, and what it does about each result."""

import time
from collections import deque
from collections.abc import Callable

from orchestrator.launch.dispatch import Plan
from orchestrator.store.folders import Folder
from orchestrator.store.runs import EpochLine, StopRequest
from orchestrator.sweeps.fusion import frame
from orchestrator.sweeps.pbt import evolve
from orchestrator.sweeps.retention import Retention
from orchestrator.sweeps.study import Study
from orchestrator.trial.events import Assignment, EpochSaved, Event, Job, RunEnded
from orchestrator.trial.summary import Trial

OUT_OF_TIME = "the sweep's time ran out (sweep.max_minutes)"
TARGET_REACHED = "the sweep reached its target (sweep.target)"
_PRUNED = "pruned by ASHA"
_CLOCK_SAVE_SECONDS = 5
_MOST_SET_ASIDE = 256


class SweepPlan(Plan):
    def __init__(self, study: Study, on_changed: Callable[[Folder], None]) -> None:
        self._study, self._on_changed = study, on_changed
        self._settings, self._objective = study.config.sweep, study.config.objective
        self._record = study.folder.record()
        self._began = self._clock_saved = time.monotonic()
        self._retention = Retention(study)
        self._pause_at: int | None = None
        self._asha = None
        self.ended_by: str | None = None
        self.removed_checkpoints = 0
        if self._settings.scheduler == "asha":
            from orchestrator.launch.asha import Asha

            self._asha = Asha(self._settings.asha)
        study.complete_seeds()
        self._replay()
        self._queue = deque[Trial]() if self._settings.scheduler == "pbt" else deque(self._live())

    def next_job(self, running: int) -> Job | None:
        self._check_clock()
        if self._settings.scheduler == "pbt":
            if not self._queue and not running:
                self._next_generation()
        else:
            while not self._queue and self._propose():
                pass
            if not self._queue and not running and self.ended_by != OUT_OF_TIME:
                self._enqueue(self._study.add_confirmations())
        if not self._queue:
            return None
        first = self._queue.popleft()
        members = self._stack_around(first) if first.info.fused else [first]
        runs = tuple(Assignment(trial.folder, trial.record.config) for trial in members)
        return Job(runs, self._pause_at, lockstep=self._asha is not None, fused=first.info.fused)

    def observe(self, event: Event) -> None:
        if isinstance(event, EpochSaved):
            trial = self._study.trials[event.run]
            if event.line["epoch"] > len(trial.history) + 1:  # Reports died with their worker.
                trial.history = event.run.history()
            trial.history[event.line["epoch"] - 1 :] = [event.line]
            self._judge(trial, event.line)
        elif isinstance(event, RunEnded):
            trial = self._study.trials[event.run]
            trial.outcome, trial.history = event.run.outcome(), event.run.history()
            self._retention.count(trial)
            self.removed_checkpoints += self._retention.enforce()
        self._check_clock()

    def save_clock(self) -> None:
        self._clock_saved = time.monotonic()
        self._record.model_copy(update={"seconds": self._seconds}).write(self._study.folder.path)

    def _live(self) -> list[Trial]:
        return [trial for trial in self._study.trials.values() if trial.outcome is None]

    def _stack_around(self, first: Trial) -> list[Trial]:
        """Takes from the queue the trials that can train as one model with `first`."""
        members, others, shared = [first], list[Trial](), frame(first.record.config)
        # TPE should know all it can before each point, so only a point's own seeds share a stack.
        looks_ahead = self._settings.search != "tpe"
        while len(members) < self._record.fusion.width and len(others) < _MOST_SET_ASIDE:
            if self._queue:
                trial = self._queue.popleft()
                alike = trial.info.fused and frame(trial.record.config) == shared
                (members if alike else others).append(trial)
            elif not (looks_ahead and self._propose()):
                break
        self._queue.extendleft(reversed(others))
        return members

    def _propose(self) -> bool:
        added = [] if self.ended_by else self._study.add_point()
        self._enqueue(added)
        return bool(added)

    def _enqueue(self, trials: list[Trial]) -> None:
        self._queue.extend(trial for trial in trials if trial.outcome is None)

    def _next_generation(self) -> None:
        while self._propose():
            pass
        self._queue.clear()
        if not (live := self._live()):
            return
        every, epoch = self._settings.pbt.every, min(len(trial.history) for trial in live)
        at_a_pause = epoch % every == 0 and 0 < epoch < self._study.config.train.epochs
        if at_a_pause and not self.ended_by:
            for member in evolve(self._study, live, epoch):
                self._on_changed(member.folder)
        self._pause_at = (epoch // every + 1) * every
        self._enqueue(live)

    def _replay(self) -> None:
        """Tells ASHA and the target what happened before a resume, in the order that it did."""
        trials = self._study.trials.values()
        saved = [(trial, line) for trial in trials for line in trial.history]
        for trial, line in sorted(saved, key=lambda pair: pair[1]["time"]):
            self._judge(trial, line)
        for trial in trials:
            if trial.outcome:
                self._retention.count(trial)
        self.removed_checkpoints += self._retention.enforce()

    def _judge(self, trial: Trial, line: EpochLine) -> None:
        if trial.info.confirms:
            return
        best = self._objective.score(trial.history[line["best_epoch"] - 1])
        pruned = self._asha and self._asha.prunes(trial.folder.id, line["epoch"], best)
        if pruned and line["epoch"] == len(trial.history) and trial.outcome is None:
            StopRequest(reason=_PRUNED).write(trial.folder.path)
        target = self._settings.target
        if target is not None and best >= self._objective.sign * target and not self.ended_by:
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
        self.ended_by = reason
        for trial in self._live():
            spared = trial.info.confirms and reason == TARGET_REACHED
            if not spared and StopRequest.read_if_present(trial.folder.path) is None:
                StopRequest(reason=reason).write(trial.folder.path)
