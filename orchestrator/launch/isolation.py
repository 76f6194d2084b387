"""Keeps a trial from changing or ending another, and within its time and its sweep's.

The user's Python gets a process of its own, if it has neighbours or a time limit.
"""

import atexit
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TypeAlias

from orchestrator.config.trial import TrialConfig, TrialSettings
from orchestrator.errors import OrchestratorError, OutOfTime, UserCodeError, WorkerLost
from orchestrator.interrupts import alarm
from orchestrator.launch.forkserver import Died
from orchestrator.launch.preload import THREAD_VARIABLES, Imports, Preloader, begin_trial
from orchestrator.launch.worker import work
from orchestrator.run.events import (
    Assignment,
    Event,
    Halted,
    Job,
    Notice,
    RunEnded,
    WorkerResources,
)
from orchestrator.run.gpu_use import CardMeter
from orchestrator.store.runs import OUT_OF_TIME, Cause, Outcome, StopRequest
from orchestrator.trainables import trainable_of
from orchestrator.usercode.bundle import Code, users_targets
from orchestrator.usercode.importing import activate, active_code
from orchestrator.usercode.settings import exits_raised, set_environment, settings_kept

_Events: TypeAlias = Generator[Event, None, None]
# For the user's `finally` blocks: after an interruption, and past the time limit.
_UNWINDING_SECONDS, _OVERTIME_SECONDS = 10, 1
# A check is also the first to import and to load what the user's code needs.
_LEAST_CHECK_SECONDS = 10

preloader = Preloader()
atexit.register(preloader.close)


class _OutOfTime(Exception):
    def __init__(self, of_sweep: bool) -> None:
        self.of_sweep = of_sweep


class _Deadline:
    """A trial's own limit is exact. Its sweep's lets it finish an epoch, unless it hangs."""

    def __init__(self, job: Job, own_seconds: float) -> None:
        self._heard, self._patience = time.monotonic(), job.grace
        self._own, self._of_sweep = self._heard + own_seconds, self._heard + job.seconds

    def note_event(self) -> None:
        before, self._heard = self._heard, time.monotonic()
        self._patience = max(self._patience, 2 * (self._heard - before))

    @property
    def at(self) -> float:
        return min(self._own, max(self._of_sweep, self._heard) + self._patience)

    def passed(self) -> _OutOfTime:
        return _OutOfTime(of_sweep=self.at < self._own)


class _Exited(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


@contextmanager
def contained(config: TrialConfig) -> Iterator[None]:
    """For the driver's check of a point, which builds the user's modules and calls them once."""
    if not active_code():
        yield
        return
    seconds = max(config.trial.seconds_left([]), _LEAST_CHECK_SECONDS)
    deadline = time.monotonic() + seconds
    try:
        with alarm(seconds), exits_raised(), settings_kept(config.to_tree()):
            yield
    except KeyboardInterrupt:
        if time.monotonic() < deadline:
            raise
        raise OutOfTime(f"{config.trial.out_of_time}, while it was being checked") from None
    except SystemExit as error:
        raise UserCodeError(f"Its code raised SystemExit: {error}") from None


def run_job(job: Job, resources: WorkerResources) -> _Events:
    """Raises WorkerLost if a signal ended the trial's process, so that it may be tried again."""
    # With several workers, the GPUs are theirs.
    meter = CardMeter(job, resources.gpus if resources.workers == 1 else 0)
    with closing(meter), closing(_run_job(job, resources)) as events:
        for event in events:
            if isinstance(event, RunEnded):
                meter.close()
            yield event


def _run_job(job: Job, resources: WorkerResources) -> _Events:
    if trainable_of(job.runs[0].config).STARTS_PROCESS:
        return (yield from work(job, resources))
    settings = TrialSettings.parse(job.runs[0].config.get("trial", {}))
    reported = set()
    try:
        with closing(_attempt(job, resources, settings)) as events:
            for event in events:
                if isinstance(event, RunEnded):
                    reported.add(event.run)
                yield event
    except (_OutOfTime, _Exited) as cause:
        left = [run for run in job.runs if run.folder not in reported]
        if isinstance(cause, _OutOfTime) and cause.of_sweep:
            yield from map(_stopped_with_sweep, left)
        elif len(job.runs) > 1:
            yield Notice(f"{len(left)} fused trials were ended together, and go on one by one.")
            for run in left:
                yield from run_job(replace(job, runs=(run,), fused=False), resources)
        elif left:
            yield _end(left[0], cause, settings)


def _stopped_with_sweep(run: Assignment) -> Event:
    if not (folder := run.folder).outcome():
        stop = StopRequest.read_if_present(folder.path) or OUT_OF_TIME
        Outcome.stopped_by(stop).after(folder.history()).write(folder.path)
    return RunEnded(folder)


def _end(run: Assignment, cause: _OutOfTime | _Exited, settings: TrialSettings) -> Event:
    folder, outcome = run.folder, Outcome(status="failed", time=time.time())
    if folder.outcome():
        return RunEnded(folder)
    if isinstance(cause, _OutOfTime):
        update = {"reason": settings.out_of_time, "cause": Cause.TRIAL_MINUTES}
    elif cause.status < 0:
        name = signal.strsignal(-cause.status)
        raise WorkerLost(f"its process was ended by signal {-cause.status} ({name}).")
    elif cause.status == 0 and trainable_of(run.config).MAY_EXIT and folder.history():
        update = {"status": "finished"}
    else:
        update = {"reason": f"Its code ended the process, with exit status {cause.status}."}
    outcome.model_copy(update=update).after(folder.history()).write(folder.path)
    return RunEnded(folder)


def _attempt(job: Job, resources: WorkerResources, settings: TrialSettings) -> _Events:
    first, seconds, code = job.runs[0], math.inf, None
    with suppress(OrchestratorError, OSError):  # `work` meets it again, and reports it.
        if settings.max_minutes:
            seconds = min(settings.seconds_left(run.folder.history()) for run in job.runs)
        if users_targets(first.config):
            code = Code.parse(first.folder.code())  # The driver has trusted it.
    if code is None:
        return (yield from _in_this_process(job, resources, seconds))
    variables = os.environ.copy()
    # So that the processes which the trial starts keep to its CPUs too.
    set_environment(dict.fromkeys(THREAD_VARIABLES, str(resources.threads)) | variables)
    try:
        has_neighbours = first.folder.owner != first.folder
        if (
            settings.isolate
            and (has_neighbours or settings.max_minutes)
            and _can_move(code, resources)
        ):
            yield from _in_own_process(job, resources, code, seconds)
        else:
            activate(code)
            with exits_raised(), settings_kept(first.config):
                yield from _in_this_process(job, resources, seconds)
    finally:
        for name in set(THREAD_VARIABLES) - variables.keys():
            os.environ.pop(name, None)


def _can_move(code: Code, resources: WorkerResources) -> bool:
    """Only the worker has a connection to Ray, and only a notebook has what it defines."""
    has_actors = resources.workers > 1 or not resources.cpus
    return not (has_actors or {"ray", "__main__"} & code.needs)


def _in_this_process(job: Job, resources: WorkerResources, seconds: float) -> _Events:
    try:
        trainable_of(job.runs[0].config).runner_class()  # Its imports are not the trial's time.
    except ImportError as error:
        yield Halted(f"{socket.gethostname()} cannot train: {error}. Mend that, then `resume`.")
        return
    deadline = _Deadline(job, seconds)
    with closing(work(job, resources)) as events:
        while (left := deadline.at - time.monotonic()) > 0:
            try:
                with alarm(left):
                    event = next(events, None)
            except KeyboardInterrupt:
                if time.monotonic() < deadline.at:
                    raise
                break
            if event is None:
                return
            yield event
            deadline.note_event()
    raise deadline.passed()


def _in_own_process(job: Job, resources: WorkerResources, code: Code, seconds: float) -> _Events:
    process, deadline = None, _Deadline(job, seconds)
    try:
        process = preloader.fork(
            job.runs[0], code, resources, min(seconds, job.seconds + job.grace)
        )
        deadline = _Deadline(job, seconds)
        process.call(_begin, job, resources)
        while not isinstance(event := process.call(_next, deadline=deadline.at), Imports):
            yield event
            deadline.note_event()
        preloader.learn(event)
    except TimeoutError:
        if process:
            process.end(_OVERTIME_SECONDS)
        raise deadline.passed() from None
    except Died:
        status = process.end(_UNWINDING_SECONDS) if process else -signal.SIGKILL
        if process is None:  # A fork server was killed.
            preloader.close()
        raise _Exited(status) from None
    finally:
        if process:
            process.end(_UNWINDING_SECONDS)


# In a trial's own process: what it has yet to do, and what it has imported.
_events: Iterator[Event]
_imports: Callable[[], Imports]


def _begin(job: Job, resources: WorkerResources) -> None:
    global _events, _imports
    _events, _imports = (events := work(job, resources)), begin_trial()
    atexit.register(events.close)


def _next() -> Event | Imports:
    return next(_events, None) or _imports()
