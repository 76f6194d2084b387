"""What a sweep trains next, and what it does about each result."""

import math
import time
from collections import deque
from collections.abc import Container, Iterator

from orchestrator.launch.dispatch import Plan
from orchestrator.run.events import EVERY_EPOCH, Assignment, EpochSaved, Event, Job, RunEnded
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import OUT_OF_TIME, Cause, EpochLine, StopRequest
from orchestrator.sweeps.clock import training_seconds
from orchestrator.sweeps.failures import fail_alike
from orchestrator.sweeps.fusion import frame
from orchestrator.sweeps.schedulers import NextTrials
from orchestrator.sweeps.searchers import Curve
from orchestrator.sweeps.study import NOT_PROMOTED, Study
from orchestrator.trainables import trainable_of

OUT_OF_EPOCHS = StopRequest(
    reason="the sweep's epochs ran out (sweep.budget_epochs)", cause=Cause.SWEEP_EPOCHS
)
TARGET_REACHED = StopRequest(
    reason="the sweep reached its target (sweep.target)", cause=Cause.SWEEP_TARGET
)
_CLOCK_SAVE_SECONDS = 5
_GRACE_SHARE, _LEAST_GRACE_SECONDS = 0.1, 10
_OLDEST_REPORT_SECONDS = 1
_MOST_SET_ASIDE = 256
# Configurations differ in speed, so a stack is sized with this margin.
_SLOWER = 1.3


class SweepPlan(Plan):
    def __init__(self, study: Study) -> None:
        self._study, self._settings = study, study.settings
        self._record = study.folder.record()
        self._began = self._clock_saved = time.monotonic()
        # Trials that train next.
        self._queue = deque[Curve]()
        # The epoch up to which each trial's are set aside from sweep.budget_epochs.
        self._reserved: dict[Curve, int] = {}
        self.ended_by: StopRequest | None = None
        self._is_resumed = bool(study.trials)
        self._replay(list(study.trials.values()))
        self._enqueue(NextTrials([c for c in self._live() if study.trial_of[c].info.confirms]))

    def next_job(self, running: int) -> Job | None:
        study = self._study
        self._check_clock()
        if request := StopRequest.read_if_present(study.folder.path):
            self._end(request)
        if not self._queue and self._given_up():
            return None
        if not self._queue and not running:
            for curve in study.running():
                curve.state = "waiting"
        if not (self._queue or self._ask() or running):
            self._wind_up()
        if not self._queue:
            return None
        first = self._queue.popleft()
        fused = study.trial_of[first].info.fused
        curves = self._stack_around(first) if fused else [first]
        members = [study.trial_of[curve] for curve in curves]
        runs = tuple(Assignment(trial.folder, trial.record.config) for trial in members)
        study.clock.workers = max(study.clock.workers, running + 1)
        limit = 60 * (self._settings.max_minutes or math.inf)
        left, grace = max(limit - self._seconds, 0), max(limit * _GRACE_SHARE, _LEAST_GRACE_SECONDS)
        return Job(runs, first.until, self._rungs(curves), fused, seconds=left, grace=grace)

    def _rungs(self, curves: list[Curve]) -> Container[int]:
        """Where these trials wait for the driver. A budget that is nearly spent is doled out."""
        scheduler, settings, first = self._study.scheduler, self._settings, curves[0]
        has_budget = settings.budget_epochs is not None
        always_pauses = trainable_of(self._study.config).ALWAYS_PAUSES
        if not (always_pauses and first.length) or settings.target is not None:
            return EVERY_EPOCH if scheduler.STOPS or has_budget else ()
        rungs = scheduler.rungs(first.length)
        if not has_budget:
            return rungs
        last = min(first.until or first.length, first.length)
        more = sum(last - self._reserved.get(curve, curve.epochs) for curve in curves)
        if rungs or more > self._unreserved(first):
            return EVERY_EPOCH
        self._reserved |= {curve: last for curve in curves if curve in self._reserved}
        return ()

    def observe(self, event: Event) -> None:
        if isinstance(event, EpochSaved):
            self._take_epoch(event)
        elif isinstance(event, RunEnded):
            trial = self._study.trials[event.run]
            trial.outcome = event.run.outcome()
            trial.history = event.run.history(trial.outcome)
            self._study.update(trial)
            self._reserved.pop(self._study.curves[event.run], None)
            self._study.keep_within_disk_limit()
        self._check_clock()

    def save_clock(self) -> None:
        self._clock_saved = time.monotonic()
        self._record.model_copy(update={"seconds": self._seconds}).write(self._study.folder.path)

    def remarks(self) -> Iterator[str]:
        """What the user should know about how the sweep ended."""
        study, budget = self._study, self._settings.budget_epochs
        if self.ended_by:
            yield f"Stopped: {self.ended_by.reason}."
        elif text := self._given_up():
            yield text
        elif study.exhausted and self._settings.trials:
            yield f"The space has only {len(study.search.observations)} distinct configuration(s)."
        if budget:
            yield f"Trained {study.trained} of at most {budget} epochs (sweep.budget_epochs)."
        if reused := sum(bool(curve.reused) for curve in study.trial_of):
            yield f"{reused} trial(s) took over the training of their twins in sweep.warm_start."
        if study.removed:
            yield (
                f"Removed the checkpoints of the {study.removed} worst trial(s), to stay "
                f"within sweep.max_disk_gb={self._settings.max_disk_gb:g}."
            )

    def _given_up(self) -> str | None:
        return None if self._is_resumed else fail_alike(self._study.trials.values())

    def _take_epoch(self, event: EpochSaved) -> None:
        study, epoch = self._study, event.line["epoch"]
        trial, curve = study.trials[event.run], study.curves[event.run]
        if epoch > curve.epochs:
            # Reports arrive in batches. The wall clock may jump, so it gives only their age.
            age = min(max(time.time() - event.line["time"], 0), _OLDEST_REPORT_SECONDS)
            study.clock.count(time.monotonic() - age, training_seconds([event.line]))
        if epoch > len(trial.history) + 1:  # Reports died with their worker.
            trial.history = event.run.history()
        trial.history[epoch - 1 :] = [event.line]
        study.update(trial, unchanged=epoch - 1)
        curve.can_pause = event.resumable
        if self._reserved.get(curve, 0) <= epoch:
            self._reserved.pop(curve, None)
        if self._judge(trial, event.line) or epoch == (curve.length or study.length):
            return
        if not (curve.can_pause and curve.until and epoch >= curve.until):
            self._reserve_epoch(curve)
        elif study.scheduler.PAUSES and curve.state == "running":
            study.pause(trial)

    def _live(self) -> list[Curve]:
        return [curve for curve, trial in self._study.trial_of.items() if trial.outcome is None]

    def _ask(self) -> bool:
        chosen = self._study.scheduler.next_trials()
        self._replay(self._study.take_reused())
        if chosen:
            self._enqueue(chosen)
        return chosen is not None

    def _enqueue(self, chosen: NextTrials) -> None:
        for curve in chosen.curves:
            if curve.state == "waiting":
                curve.state, curve.until = "running", chosen.until
                self._queue.append(curve)
                if curve.epochs != curve.length:
                    self._reserve_epoch(curve)

    def _reserve_epoch(self, curve: Curve) -> None:
        """Lets a trial train one more epoch, or stops it. No number of workers can overspend."""
        if self._settings.budget_epochs is None or curve in self._reserved:
            return
        if self._unreserved(curve) > 0:
            self._reserved[curve] = curve.epochs + 1
        else:
            self._study.stop(curve, OUT_OF_EPOCHS)

    def _unreserved(self, curve: Curve) -> float:
        """The epochs that are left for it. A confirmation may take those that were kept back."""
        confirms, budget = self._study.trial_of[curve].info.confirms, self._settings.budget_epochs
        left = (budget or 0) - self._study.trained if confirms else self._study.unspent()
        return left - sum(last - other.epochs for other, last in self._reserved.items())

    def _wind_up(self) -> None:
        """The search is over. Of the paused trials, only the leaders are worth a worker's test."""
        study = self._study
        if paused := study.waiting():
            leaders = {
                t.folder for s in study.leaderboard()[: self._settings.keep_top] for t in s.trials
            }
            for curve in paused:
                study.stop(curve, NOT_PROMOTED, now=study.trial_of[curve].folder not in leaders)
            self._enqueue(NextTrials(paused))
        if not self._queue and not self._is_cut_off:
            self._enqueue(NextTrials(study.add_confirmations()))

    def _stack_around(self, first: Curve) -> list[Curve]:
        """Takes from the queue the trials that can train as one model with `first`."""
        trial_of = self._study.trial_of
        members, shared = [first], (first.until, frame(trial_of[first].record.config))
        others: list[Curve] = []
        while len(members) < self._widest_stack(first) and len(others) < _MOST_SET_ASIDE:
            if self._queue:
                trial = trial_of[curve := self._queue.popleft()]
                fits = trial.info.fused and (curve.until, frame(trial.record.config)) == shared
                (members if fits else others).append(curve)
            elif not self._may_ask_ahead(members, others) or not self._ask():
                break
        self._queue.extendleft(reversed(others))
        return members

    def _may_ask_ahead(self, members: list[Curve], others: list[Curve]) -> bool:
        if any(curve.until != members[0].until for curve in others):
            return False
        # A searcher that learns must not run far ahead of the results.
        batch = self._record.fusion.batch * self._settings.repeats
        return not self._study.searcher.LEARNS or len(members) + len(others) < batch

    def _widest_stack(self, first: Curve) -> float:
        """Under a time limit it must finish, so the first trial trains alone and sets the pace."""
        study, width = self._study, self._record.fusion.width
        if self._settings.max_minutes is None or study.scheduler.SYNCHRONOUS or self.ended_by:
            return width
        epochs = (first.until or first.length or 0) - first.epochs
        if not (pace := study.clock.pace):
            return 1
        return min(width, study.clock.seconds_left / pace / _SLOWER // max(epochs, 1))

    def _replay(self, trials: list[StoredRun]) -> None:
        """Judges epochs that were trained earlier, in the order in which they were saved."""
        saved = [(trial, line) for trial in trials for line in trial.history]
        for trial, line in sorted(saved, key=lambda pair: pair[1]["time"]):
            self._judge(trial, line)
        if trials:
            self._study.keep_within_disk_limit()

    def _judge(self, trial: StoredRun, line: EpochLine) -> bool:
        """Whether the scheduler stops the trial."""
        if trial.info.confirms:
            return False
        curve, epoch = self._study.curves[trial.folder], line["epoch"]
        reason = self._study.scheduler.stops(curve, epoch)
        if curve.length is None and epoch == self._study.length:
            reason = None  # Others have ended here, so there is no training left to save.
        if reason and epoch == curve.epochs and trial.outcome is None:
            StopRequest(reason=reason, cause=Cause.PRUNED).write(trial.folder.path)
        target, sign = self._settings.target, self._study.config.objective.sign
        if target is not None and not self.ended_by:
            best = curve.result(epoch)
            if best.allowed and best.score >= sign * target:
                self._end(TARGET_REACHED)
        return reason is not None

    @property
    def _seconds(self) -> float:
        return self._record.seconds + time.monotonic() - self._began

    def _check_clock(self) -> None:
        if time.monotonic() - self._clock_saved > _CLOCK_SAVE_SECONDS:
            self.save_clock()
        if minutes := self._settings.max_minutes:
            left = self._study.clock.seconds_left = 60 * minutes - self._seconds
            if left < 0:
                self._end(OUT_OF_TIME)

    @property
    def _is_cut_off(self) -> bool:
        """A sweep that has only reached its target still confirms its leaders."""
        return self.ended_by is not None and self.ended_by.cause != Cause.SWEEP_TARGET

    def _end(self, request: StopRequest) -> None:
        if self._is_cut_off:
            return
        self.ended_by, self._study.closed = request, True
        for curve in self._live():
            if self._is_cut_off or not self._study.trial_of[curve].info.confirms:
                self._study.stop(curve, request)
