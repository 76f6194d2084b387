"""Runs a dispatcher's jobs as Ray Tune trials on reused actors."""

import atexit
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from orchestrator.cards import hide_cards
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import OrchestratorError, WorkerLost
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.interpreter import collect_seldom, exit_quickly
from orchestrator.launch.interrupts import raise_if_interrupted
from orchestrator.launch.isolation import run_job
from orchestrator.launch.monitor import Monitor, head_monitored
from orchestrator.launch.ray_private import tune_patched
from orchestrator.launch.resources import Allocation
from orchestrator.run.events import EpochSaved, Job, Output, Progress

# The run folders are the record, so Tune's own logs and snapshots would only cost time.
_LEAN_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
# Or else Tune itself restarts the trials of a node that was drained, unannounced and without end.
_NO_RESTARTS = {"RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1"}
# A round trip to the driver costs milliseconds, so fast epochs share one.
_REPORT_SECONDS = 0.5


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


class JobTrainable(tune.Trainable):
    """Uses none of Tune's checkpoints: a job goes on from its runs' own folders."""

    def setup(self, config: dict[str, Any]) -> None:
        sys.unraisablehook = _exit_if_terminated
        collect_seldom()
        self._job, resources = pickle.loads(config["order"])
        if not ray.get_gpu_ids():
            hide_cards()
        self._events = run_job(self._job, resources)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        # Tune ends the actor next, and the end of a private Ray waits for that.
        atexit.register(exit_quickly, 0)

    @_unwound_by_sigterm()
    def step(self) -> dict[str, Any]:
        events: list[Any] = []
        deadline, done, lost = time.monotonic() + _REPORT_SECONDS, True, None
        try:
            for event in self._events:
                events.append(event)
                epoch_over = isinstance(event, EpochSaved) and not event.more_follow
                can_wait = isinstance(event, Progress | Output | EpochSaved)
                if (epoch_over and self._job.lockstep) or (
                    can_wait and time.monotonic() > deadline
                ):
                    done = False
                    break
        except WorkerLost as error:  # Only the trial's process died, so this actor goes on.
            lost = str(error)
        # As bytes, which Tune neither flattens nor copies piece by piece.
        return {"events": pickle.dumps(events), "done": done, "lost": lost}


class _JobSource(Searcher):
    """Asks for a job only when a slot is free, so that the plan knows as much as it can."""

    def __init__(self, dispatcher: Dispatcher, allocation: Allocation, monitor: Monitor) -> None:
        super().__init__()
        self._dispatcher, self._allocation, self._monitor = dispatcher, allocation, monitor
        self.exhausted = False

    def suggest(self, trial_id: str) -> Any:
        if self._dispatcher.running >= self._monitor.slots:
            return None
        if (job := self._dispatcher.take()) is None:
            self.exhausted = not self._dispatcher.running
            return Searcher.FINISHED if self.exhausted else None
        return {"order": pickle.dumps((job, self._allocation.resources))}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for a restore that never comes."""
        return {}


class _Relay(tune.Callback):
    def __init__(self, dispatcher: Dispatcher, monitor: Monitor) -> None:
        self._dispatcher, self._monitor = dispatcher, monitor
        self._error: Exception | None = None

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        try:
            for event in pickle.loads(result.pop("events")):
                self._dispatcher.report(event)
            if result["lost"]:
                self._dispatcher.lost(_job_of(trial), result["lost"])
            elif result["done"]:
                self._dispatcher.done()
        except Exception as error:  # Tune would log it and go on, so `on_step_end` raises it.
            self._error = error

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        try:
            self._monitor.failed(_job_of(trial))
        except Exception as error:  # As above.
            self._error = error

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        raise_if_interrupted()
        if self._error:
            raise self._error
        self._monitor.poll()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _job_of(trial: Trial) -> Job:
    job: Job = pickle.loads(trial.config["order"])[0]
    return job


def _bundles(allocation: Allocation) -> tune.PlacementGroupFactory:
    own = {
        name: amount
        for name, amount in (("CPU", allocation.cpus), ("GPU", allocation.gpus))
        if amount
    }
    if allocation.workers > 1:
        return tune.PlacementGroupFactory([{}, *[own] * allocation.workers])
    return tune.PlacementGroupFactory([own, *({"CPU": cpus} for cpus in allocation.actors if cpus)])


def run_on_tune(
    dispatcher: Dispatcher,
    allocation: Allocation,
    config: TrialConfig | None,
    session_goes_on: bool,
) -> None:
    """`config` is None on a private Ray, whose one node never changes."""
    settings = (
        _LEAN_TUNE | _NO_RESTARTS | {"TUNE_MAX_PENDING_TRIALS_PG": str(allocation.most_slots)}
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    head = ray.get_runtime_context().gcs_address
    # A private Ray's folder is removed after a SIGKILL too.
    parent = None if config else ray.get_runtime_context().get_temp_dir()
    with (
        tempfile.TemporaryDirectory(
            prefix="tune-", dir=parent, ignore_cleanup_errors=True
        ) as scratch,
        warnings.catch_warnings(),
        head_monitored(head, dispatcher.resume_command) if config else nullcontext(),
        tune_patched(settings, session_goes_on, is_private=config is None) as actors,
    ):
        monitor = Monitor(dispatcher, allocation, config, actors)
        source = _JobSource(dispatcher, allocation, monitor)
        warnings.filterwarnings("ignore", module=r"ray\.")
        tune.run(
            JobTrainable,
            name="orchestrator",
            search_alg=source,
            num_samples=-1,
            resources_per_trial=_bundles(allocation),
            reuse_actors=True,
            callbacks=[_Relay(dispatcher, monitor)],
            # Only the driver uses it, so the nodes need not share it.
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    if not source.exhausted:
        raise OrchestratorError("Ray Tune stopped before the work was done. `resume` goes on.")
