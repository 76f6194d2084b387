"""The worker that holds a card, and trains several trials on it in turns from one thread."""

import gc
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from orchestrator.cuda import Lane, context_fault, is_cuda, memory
from orchestrator.errors import WorkerLost, is_out_of_memory
from orchestrator.launch.placement import JobOver, News, Orders
from orchestrator.launch.width import Width
from orchestrator.launch.worker import Worker
from orchestrator.run.events import EpochSaved, Event, Job, Progress, RunEnded, WorkerResources
from orchestrator.run.gpu_use import CardMeter
from orchestrator.training.hardware import claimed
from orchestrator.waiting import Waiting

_IDLE_SECONDS, _MEMORY_SECONDS = 0.0005, 0.1
# A trial's first steps load kernels and are captured, and so say nothing of its pace or its size.
_COLD_STEPS = 16


class _InCompany(Exception):
    """An error for which the neighbours may be to blame."""


@dataclass
class _Trial:
    job: Job
    events: Generator[Event, None, None]
    lane: Lane | None
    is_ready: Callable[[], bool]
    meter: CardMeter
    steps: int = 0
    stepped_at: float = 0.0


class Lanes(ExitStack):
    """Leaving it interrupts the trials, and frees the card."""

    def __init__(self, resources: WorkerResources, width: Width) -> None:
        super().__init__()
        self._resources, self.width = resources, width
        self._trials: dict[int, _Trial] = {}
        self._device = self.enter_context(claimed(resources.threads, resources.gpus))
        self.enter_context(_old_objects_frozen())
        self.callback(self._interrupt)
        # Each trial's share of the card's time so far, and when that was reckoned.
        self._share, self._reckoned = 0.0, time.monotonic()
        self._measured = self._cold_until = -math.inf

    def take(self, orders: Orders) -> None:
        for number in orders.go_on:
            self._trials[number].is_ready = _at_once
        for number, job in orders.jobs.items():
            self._clock()
            lane = Lane(self._device) if is_cuda(self._device) else None
            worker = Worker(job, self._resources, str(self._device), self._clock, self._excuse)
            meter = CardMeter(job, self._resources.gpus, self._trials.__len__)
            self._trials[number] = _Trial(
                job, worker.train(), lane, self._after_earlier(job), meter
            )

    def turn(self) -> Iterator[News]:
        """Lets each trial that can go on do so until it waits. Raises WorkerLost for the card."""
        ready = [number for number, trial in self._trials.items() if _is_ready(trial)]
        if not ready:
            time.sleep(_IDLE_SECONDS)
        for number in ready:
            trial, is_crowded = self._trials[number], False
            try:
                with trial.lane.entered() if trial.lane else nullcontext():
                    news, is_over = self._advance(trial)
            except _InCompany:
                news, is_over, is_crowded = [], True, True
            yield from ((number, event) for event in news)
            if is_over:
                yield from self._end(number, is_crowded)

    def _advance(self, trial: _Trial) -> tuple[list[Event], bool]:
        """What it has to tell, and whether it is over."""
        news: list[Event] = []
        trial.is_ready = _at_once
        for event in trial.events:
            if isinstance(event, Waiting):
                trial.is_ready = event.is_over
                if event.steps:
                    self._note_steps(trial, event)
                return news, False
            news.append(event)
            if isinstance(event, RunEnded):
                trial.meter.close()
            if isinstance(event, EpochSaved):
                trial.is_ready = _never if event.awaits_decision else _at_once
            if isinstance(event, EpochSaved | Progress):
                return news, False
        return news, True

    def _end(self, number: int, is_crowded: bool) -> Iterator[News]:
        company = len(self._trials)
        self._remove(number)
        # To ask waits for the card, which costs nothing once it is idle.
        may_be_broken = is_cuda(self._device) and (is_crowded or not self._trials)
        if may_be_broken and (fault := context_fault(self._device)):
            raise WorkerLost(f"its process can no longer use the GPU: {fault}")
        if is_crowded:
            self.width.note_crowding(company)
            gc.collect()
        yield number, JobOver(crowded_by=company if is_crowded else None)

    def _interrupt(self) -> None:
        for number in list(self._trials):
            self._remove(number)

    def _remove(self, number: int) -> None:
        self._clock()
        self._trials[number].meter.close()
        trial = self._trials.pop(number)
        trial.events.close()
        if trial.lane:
            trial.lane.close()

    def _after_earlier(self, job: Job) -> Callable[[], bool]:
        """A trial's next turn may come while its last still holds the folder's lock."""
        folders = {run.folder for run in job.runs}
        earlier = [n for n, t in self._trials.items() if folders & {r.folder for r in t.job.runs}]
        return lambda: self._trials.keys().isdisjoint(earlier)

    def _excuse(self, error: BaseException) -> None:
        if len(self._trials) > 1 and (is_out_of_memory(error) or context_fault(self._device)):
            raise _InCompany from None

    def _clock(self) -> float:
        now = time.monotonic()
        self._share += (now - self._reckoned) * self._resources.gpus / max(len(self._trials), 1)
        self._reckoned = now
        return self._share

    def _note_steps(self, trial: _Trial, waiting: Waiting) -> None:
        now, lanes = time.monotonic(), len(self._trials)
        if any(other.steps < _COLD_STEPS for other in self._trials.values()):
            self._cold_until = now
        elif trial.stepped_at >= self._cold_until:
            if now - self._measured > _MEMORY_SECONDS:
                self._measured = now
                card = memory(self._device)
                peaks = sum(other.lane.peak for other in self._trials.values() if other.lane)
                self.width.note_memory(
                    lanes, card.used + peaks, max(card.free - peaks, 0), card.total
                )
            self.width.note_steps(lanes, waiting.kind, waiting.steps, now - trial.stepped_at, now)
        trial.steps, trial.stepped_at = trial.steps + waiting.steps, now


def _is_ready(trial: _Trial) -> bool:
    try:
        return trial.is_ready()
    except RuntimeError:  # The card has failed, which the trial will find out for itself.
        return True


def _at_once() -> bool:
    return True


def _never() -> bool:
    return False


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """The collection after each trial would else hold up the others for a tenth of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
