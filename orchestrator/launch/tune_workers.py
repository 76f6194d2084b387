"""What a Tune trial is: a worker on a reused actor, and the driver's side that feeds it."""

import atexit
import os
import pickle
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import ray
from ray import tune

from orchestrator.cards import hide_cards
from orchestrator.errors import WorkerLost
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.interpreter import collect_seldom, exit_quickly
from orchestrator.launch.isolation import run_job
from orchestrator.launch.monitor import Monitor
from orchestrator.launch.preload import obey_thread_variable
from orchestrator.run.events import (
    EpochSaved,
    Job,
    Output,
    Progress,
    WorkerResources,
    awaits_decision,
)

# A round trip to the driver costs milliseconds, so fast epochs share one.
REPORT_SECONDS = 0.5


class _Terminated(BaseException):
    pass


@contextmanager
def _unwound_by_sigterm() -> Iterator[None]:
    """Ray's own handler raises SystemExit, which a trial would record as its code's failure."""

    def unwind(*_: object) -> None:
        raise _Terminated

    handler = signal.signal(signal.SIGTERM, unwind)
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise


def _exit_if_terminated(unraisable: "sys.UnraisableHookArgs") -> None:
    """Where SIGTERM lands in a finaliser, Python would print a traceback and carry on."""
    if issubclass(unraisable.exc_type, SystemExit | _Terminated):
        os._exit(1)
    sys.__unraisablehook__(unraisable)


@cache
def _prepare_process() -> None:
    sys.unraisablehook = _exit_if_terminated
    collect_seldom()
    obey_thread_variable()


class TuneWorker(tune.Trainable):
    """Uses none of Tune's checkpoints: a job goes on from its runs' own folders.

    Its order and its `news` travel as bytes, which Tune neither flattens nor copies piece by piece.
    """

    def setup(self, config: dict[str, Any]) -> None:
        _prepare_process()
        if not ray.get_gpu_ids():
            hide_cards()
        elif config["cards"]:
            os.environ["CUDA_VISIBLE_DEVICES"] = config["cards"]
        self.begin(pickle.loads(config["order"]))

    def begin(self, order: Any) -> None:
        raise NotImplementedError

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        # Tune ends the actor next, and the end of a private Ray waits for that.
        atexit.register(exit_quickly, 0)


class Workers(ABC):
    """The driver's side. It knows each worker by the id of its Tune trial."""

    WORKER: ClassVar[type[TuneWorker]]

    @abstractmethod
    def order(self, trial_id: str) -> Any:
        """The work of one more worker, if there is any and there is room for it."""

    @abstractmethod
    def cards_of(self, trial_id: str) -> tuple[str, ...]:
        """As in `Job.cards`."""

    @abstractmethod
    def hear(self, trial_id: str, news: Any) -> None:
        """The worker's next `step` comes after this."""

    @abstractmethod
    def lose(self, trial_id: str) -> None: ...


class JobWorker(TuneWorker):
    def begin(self, order: Any) -> None:
        self._events = run_job(*order)

    @_unwound_by_sigterm()
    def step(self) -> dict[str, Any]:
        events: list[Any] = []
        deadline, done, lost = time.monotonic() + REPORT_SECONDS, True, None
        try:
            for event in self._events:
                events.append(event)
                can_wait = isinstance(event, Progress | Output | EpochSaved)
                if awaits_decision(event) or (can_wait and time.monotonic() > deadline):
                    done = False
                    break
        except WorkerLost as error:  # Only the trial's process died, so this actor goes on.
            lost = str(error)
        return {"news": pickle.dumps((events, done, lost)), "done": done}


class JobWorkers(Workers):
    """Each has one job."""

    WORKER = JobWorker

    def __init__(
        self, dispatcher: Dispatcher, resources: WorkerResources, monitor: Monitor
    ) -> None:
        self._dispatcher, self._resources, self._monitor = dispatcher, resources, monitor
        self._jobs: dict[str, Job] = {}

    def order(self, trial_id: str) -> Any:
        if len(self._jobs) >= self._monitor.slots or not (job := self._dispatcher.take()):
            return None
        self._jobs[trial_id] = job
        return job, self._resources

    def cards_of(self, trial_id: str) -> tuple[str, ...]:
        return self._jobs[trial_id].cards

    def hear(self, trial_id: str, news: Any) -> None:
        events, done, lost = news
        for event in events:
            self._dispatcher.report(event)
        if lost:
            self._dispatcher.lost(self._jobs.pop(trial_id), lost)
        elif done:
            self._dispatcher.done(self._jobs.pop(trial_id))

    def lose(self, trial_id: str) -> None:
        self._monitor.require_startable()
        if job := self._jobs.pop(trial_id, None):
            self._monitor.failed(job)
