"""Hands a plan's jobs to a launcher, and the workers' events back."""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from orchestrator.scheduling.interrupts import raise_if_interrupted
from orchestrator.store.runs import Outcome, RunFolder
from orchestrator.trial.events import Event, Job, Notice, RunEnded


class Plan(ABC):
    """Decides what to train. It is done when it has no job and none is running."""

    @abstractmethod
    def next_job(self, running: int) -> Job | None: ...

    def observe(self, event: Event) -> None:  # noqa: B027
        pass


class SingleJob(Plan):
    def __init__(self, job: Job) -> None:
        self._jobs = [job]

    def next_job(self, running: int) -> Job | None:
        return self._jobs.pop() if self._jobs else None


class Dispatcher:
    def __init__(self, plan: Plan, listener: Callable[[Event], None], max_restarts: int) -> None:
        self._plan, self._listener, self._max_restarts = plan, listener, max_restarts
        self._waiting: deque[Job] = deque()
        self._restarts: Counter[RunFolder] = Counter()
        self.running = 0

    def has_work(self) -> bool:
        if not self._waiting and (job := self._plan.next_job(self.running)):
            self._waiting.append(job)
        return bool(self._waiting)

    def take(self) -> Job | None:
        raise_if_interrupted()
        if not self.has_work():
            return None
        self.running += 1
        return self._waiting.popleft()

    def report(self, event: Event) -> None:
        raise_if_interrupted()
        self._plan.observe(event)
        self._listener(event)

    def done(self) -> None:
        self.running -= 1

    def lost(self, job: Job, cause: str) -> None:
        """The job's worker died. Its runs go on from their checkpoints, a few times."""
        self.done()
        again = []
        for run in job.runs:
            folder = run.folder
            self._restarts[folder] += 1
            if folder.outcome() is None:
                if self._restarts[folder] <= self._max_restarts:
                    again.append(run)
                    self.report(Notice(f"The worker of {folder.id} died. It goes on in another."))
                    continue
                reason = f"Its worker died {self._restarts[folder]} time(s): {cause}"
                Outcome(status="failed", time=time.time(), reason=reason).write(folder.path)
            self.report(RunEnded(folder))
        if again:
            self._waiting.append(replace(job, runs=tuple(again)))
