"""Hands a plan's jobs to a launcher, and the workers' events back."""

import math
import re
import shlex
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from orchestrator.errors import OrchestratorError, out_of_memory_reason
from orchestrator.interrupts import raise_if_interrupted
from orchestrator.launch.sharing import SharedCards
from orchestrator.run.events import Assignment, EpochSaved, Event, Halted, Job, Notice, RunEnded
from orchestrator.store.files import read_if_present, remove_file
from orchestrator.store.runs import LOG_FILE, Outcome, RunFolder, StopRequest
from orchestrator.waiting import Waiting

# As PyTorch, CUDA's libraries, TensorFlow, JAX and CuPy say it.
_NO_GPU_MEMORY = re.compile(
    r"CUDA[ _](driver )?(error[:_] ?)?out.of.memory|(torch|cuda|memory)\.OutOfMemoryError"
    r"|CU[A-Z]+_(STATUS_)?ALLOC_FAILED|busy or unavailable"
    r"|(?P<can_fragment>RESOURCE_EXHAUSTED: Out of memory|OOM when allocating)",
    re.IGNORECASE,
)
# torchrun and Hydra print much after the error itself.
_LOG_END_BYTES = 20_000
_WAIT_SECONDS = 0.25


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


def end_as_stopped(run: RunFolder, request: StopRequest) -> bool:
    """For a run that has no worker to hear of the request. False if it had ended."""
    if run.outcome():
        return False
    stopped = Outcome.stopped_by(request)
    with run.writing():
        stopped.after(run.history()).write(run.path)
    return True


class Dispatcher:
    def __init__(self, plan: Plan, listener: Callable[[Event], None], max_restarts: int) -> None:
        self._plan, self._listener, self._max_restarts = plan, listener, max_restarts
        self._waiting: deque[Job] = deque()
        # How far each run has come, and how often its worker has died there.
        self._deaths: dict[RunFolder, tuple[tuple[int, int], int]] = {}
        self._ended: set[RunFolder] = set()
        self._owner = "RUN"
        self._taken: dict[RunFolder, None] = {}
        self.running = 0
        # None where Ray alone hands out the cards.
        self.cards: SharedCards | None = None
        # What was short of memory through no fault of its own. It goes on once its job is over.
        self._excused: dict[RunFolder, Job] = {}
        # How much of each run's log tells of such earlier attempts.
        self._excused_bytes: dict[RunFolder, int] = {}
        # Jobs that wait for other programs to make room, and let the rest pass.
        self._parked: list[Job] = []

    def has_work(self) -> bool:
        if not self._waiting and (job := self._plan.next_job(self.running + len(self._parked))):
            self._waiting.append(job)
        return bool(self._waiting or self._parked)

    def take(self, company: int = 0, on: tuple[str, ...] = ()) -> Job | None:
        """For a card that has so many lanes already, and that name."""
        raise_if_interrupted()
        if self.cards and self.running and not (on or self.cards.has_room()):
            self._tell_of_cards()
            return None
        if fitting := [job for job in self._parked if self.cards and self.cards.has_room(job, on)]:
            self._parked.remove(fitting[0])
            self._waiting.appendleft(fitting[0])
        if not self.has_work():
            return None
        job = self._waiting[0] if self._waiting else None
        if job and company >= (job.most_lanes or math.inf):
            return None
        if job and self.cards:
            job = self.cards.place(job, on)
            self._tell_of_cards()
        if job is None:
            self._wait_for_a_card()
            return None
        self._waiting.popleft()
        self.running += 1
        self._owner = str(job.runs[0].folder.owner.path)
        self._taken |= dict.fromkeys(run.folder for run in job.runs)
        return job

    def _tell_of_cards(self) -> None:
        for text in self.cards.take_notices() if self.cards else ():
            self.say(text)

    def _wait_for_a_card(self) -> None:
        """A stop or the end of the sweep's time needs no card."""
        if self.running:
            return
        self._plan.observe(Waiting(lambda: True))
        jobs = self._waiting or self._parked
        if request := StopRequest.read_if_present(jobs[0].runs[0].folder.path):
            runs = jobs[0].runs
            del jobs[0]
            for run in runs:
                self._stop(run.folder, request)
        else:
            time.sleep(_WAIT_SECONDS)

    def stop_request(self) -> StopRequest | None:
        """The user's, for all of the work."""
        run = next(iter(self._taken), None)
        return StopRequest.read_if_present(run.owner.path) if run else None

    def end_unplaced(self, request: StopRequest) -> None:
        """Stops the runs here, since no worker has come that could."""
        while self._taken:
            for folder in self._taken:
                self._stop(folder, request)
            self._taken, self.running = {}, 0
            self.take()

    def _stop(self, folder: RunFolder, request: StopRequest) -> None:
        if end_as_stopped(folder, request):
            self.report(RunEnded(folder))

    def resume_command(self) -> str:
        return f"orchestrator resume {shlex.quote(self._owner)} cluster.address=..."

    def report(self, event: Event) -> None:
        raise_if_interrupted()
        if isinstance(event, Halted):
            raise OrchestratorError(event.reason)
        if self.cards and isinstance(event, EpochSaved):
            self.cards.warm(event.run)
        if isinstance(event, RunEnded):
            if self._is_excused(event.run):
                return
            self._ended.add(event.run)
        self._plan.observe(event)
        self._listener(event)

    def _is_excused(self, run: RunFolder) -> bool:
        outcome = run.outcome() if self.cards else None
        if not (self.cards and outcome and outcome.status == "failed" and not outcome.cause):
            return False
        log = read_if_present(run.path / LOG_FILE) or b""
        end = log[self._excused_bytes.get(run, 0) :][-_LOG_END_BYTES:].decode(errors="replace")
        lacked_memory = _NO_GPU_MEMORY.search(f"{outcome.reason} {end}")
        job = lacked_memory and self.cards.excuse(run, bool(lacked_memory["can_fragment"]))
        if not job:
            return False
        remove_file(run.path / Outcome.FILE)
        self._excused[run], self._excused_bytes[run] = job, len(log)
        self.say(f"Run {run.id} ran out of GPU memory, perhaps through others. It waits for room.")
        return True

    def done(self, job: Job) -> None:
        self.running -= 1
        if self.cards:
            self.cards.release(job)
            if again := self._excused.pop(job.runs[0].folder, None):
                is_parked = self.cards.needs_others_to_leave(again)
                (self._parked if is_parked else self._waiting).append(again)

    def say(self, text: str) -> None:
        self.report(Notice(text))

    def lost(self, job: Job, cause: str) -> None:
        """The job's worker died. Its runs go on from their checkpoints, while they get on."""
        again = []
        for run in self._unended(job):
            folder = run.folder
            if (deaths := self._deaths_without_progress(folder)) <= self._max_restarts:
                again.append(run)
                self.say(f"The worker of {folder.id} died. It goes on in another.")
            else:
                self._fail(
                    folder,
                    f"Its worker died {deaths} time(s) since its last checkpoint, which is more "
                    f"than cluster.max_restarts={self._max_restarts}: {cause}",
                )
        if again:
            self._waiting.append(replace(job, runs=tuple(again)))
        self.done(job)

    def excuse_deaths(self) -> None:
        """After a pre-emption, which is no trial's fault."""
        self._deaths.clear()

    def lost_together(self, jobs: list[Job]) -> None:
        """Any of them may have ended their worker, so each goes on alone, and none is blamed."""
        self.say(f"A worker with {len(jobs)} trials on its GPU was lost. They go on one by one.")
        for job in jobs:
            self._again(job, most_lanes=1)

    def crowded(self, job: Job, company: int) -> None:
        self.say(
            f"Run {job.runs[0].folder.id} ran out of memory among {company} trials on its GPU. "
            "It goes on with more room."
        )
        self._again(job, most_lanes=company // 2)

    def _again(self, job: Job, most_lanes: int) -> None:
        if runs := self._unended(job):
            self._waiting.append(replace(job, runs=tuple(runs), most_lanes=most_lanes))
        self.done(job)

    def out_of_memory(self, job: Job, cause: str) -> None:
        """The job's worker was killed for want of memory, as it would be again."""
        runs = self._unended(job)
        if len(job.runs) == 1:
            for run in runs:
                self._fail(run.folder, out_of_memory_reason(cause))
        elif runs:
            self.say(f"{len(runs)} fused trials ran out of memory together, and go on one by one.")
            self._waiting.extend(replace(job, runs=(run,), fused=False) for run in runs)
        self.done(job)

    def _unended(self, job: Job) -> list[Assignment]:
        """Also reports the ends that the job's worker had no time to."""
        runs = []
        for run in job.runs:
            if run.folder in self._excused:
                continue
            if run.folder.outcome() is None:
                runs.append(run)
            elif run.folder not in self._ended:
                self.report(RunEnded(run.folder))
        return runs

    def _deaths_without_progress(self, folder: RunFolder) -> int:
        furthest, deaths = self._deaths.get(folder, ((0, 0), 0))
        if (reached := folder.progress()) > furthest:
            furthest, deaths = reached, 0
        self._deaths[folder] = furthest, deaths + 1
        return deaths + 1

    def _fail(self, folder: RunFolder, reason: str) -> None:
        Outcome(status="failed", time=time.time(), reason=reason).write(folder.path)
        self.report(RunEnded(folder))
