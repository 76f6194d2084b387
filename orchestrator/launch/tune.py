"""Runs a dispatcher's jobs as Ray Tune trials on reused actors."""

import logging
import pickle
import tempfile
import warnings
from collections import deque
from contextlib import nullcontext
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import OrchestratorError
from orchestrator.interrupts import raise_if_interrupted
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.monitor import Monitor, StoppedUnplaced, head_monitored
from orchestrator.launch.placement import Cards
from orchestrator.launch.ray_private import tune_patched
from orchestrator.launch.resources import Allocation
from orchestrator.launch.slurm.pool import Pool
from orchestrator.launch.tune_lanes import LanesWorkers
from orchestrator.launch.tune_workers import JobWorkers, Workers

# The run folders are the record, so Tune's own logs and snapshots would only cost time.
_LEAN_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
# Or else Tune itself restarts the trials of a node that was drained, unannounced and without end.
_NO_RESTARTS = {"RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1"}


class _WorkSource(Searcher):
    """Asks for a job only when a slot is free, so that the plan knows as much as it can."""

    def __init__(self, dispatcher: Dispatcher, workers: Workers) -> None:
        super().__init__()
        self._dispatcher, self._workers = dispatcher, workers
        self.exhausted = False

    def suggest(self, trial_id: str) -> Any:
        if order := self._workers.order(trial_id):
            cards = ",".join(self._workers.cards_of(trial_id))
            return {"order": pickle.dumps(order), "cards": cards}
        self.exhausted = not (self._dispatcher.running or self._dispatcher.has_work())
        return Searcher.FINISHED if self.exhausted else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for a restore that never comes."""
        return {}


class _InOrder(FIFOScheduler):
    """Tune's own looks through all trials so far, twice for each event."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pending = deque[Trial]()

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._pending.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        while self._pending and self._pending[0].status != Trial.PENDING:
            self._pending.popleft()
        return self._pending[0] if self._pending else None


class _Relay(tune.Callback):
    def __init__(self, workers: Workers, monitor: Monitor) -> None:
        self._workers, self._monitor = workers, monitor
        self._error: Exception | None = None

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        try:
            self._workers.hear(trial.trial_id, pickle.loads(result.pop("news")))
        except Exception as error:  # Tune would log it and go on, so `on_step_end` raises it.
            self._error = error

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        try:
            self._workers.lose(trial.trial_id)
        except Exception as error:  # As above.
            self._error = error

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        raise_if_interrupted()
        if self._error:
            raise self._error
        self._monitor.poll()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _on_its_card(worker: Any, allocation: Allocation, names: list[str]) -> Any:
    """A process that has started CUDA keeps its card.

    Tune reuses it only for an equal request, so those for two cards differ by a byte of memory.
    """

    def request(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return _bundles(allocation, names.index(config.get("cards", names[0])))

    return tune.with_resources(worker, request)


def _bundles(allocation: Allocation, memory: int = 0) -> tune.PlacementGroupFactory:
    # Ray counts in ten-thousandths.
    gpus = allocation.gpus * (10_000 // allocation.sharing) / 10_000
    amounts = {"CPU": allocation.cpus, "GPU": gpus, "memory": memory}
    own = {name: amount for name, amount in amounts.items() if amount}
    if allocation.workers > 1:
        return tune.PlacementGroupFactory([{}, *[own] * allocation.workers])
    return tune.PlacementGroupFactory([own, *({"CPU": cpus} for cpus in allocation.actors if cpus)])


def run_on_tune(
    dispatcher: Dispatcher,
    allocation: Allocation,
    config: TrialConfig | None,
    session_goes_on: bool,
    pool: Pool | None = None,
) -> None:
    """`config` is None on a private Ray, whose one node never changes."""
    settings = (
        _LEAN_TUNE | _NO_RESTARTS | {"TUNE_MAX_PENDING_TRIALS_PG": str(allocation.most_slots)}
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    head = ray.get_runtime_context().gcs_address
    is_private = bool(pool or not config)
    # A private Ray's folder is removed after a SIGKILL too.
    parent = ray.get_runtime_context().get_temp_dir() if is_private else None
    with (
        tempfile.TemporaryDirectory(
            prefix="tune-", dir=parent, ignore_cleanup_errors=True
        ) as scratch,
        warnings.catch_warnings(),
        nullcontext() if is_private else head_monitored(head, dispatcher.resume_command),
        tune_patched(settings, session_goes_on, is_private) as actors,
    ):
        monitor = Monitor(dispatcher, allocation, config, actors, pool)
        workers: Workers = JobWorkers(dispatcher, allocation.resources, monitor)
        if allocation.lanes:
            workers = LanesWorkers(
                Cards(dispatcher, allocation.lanes), allocation.resources, monitor
            )
        source = _WorkSource(dispatcher, workers)
        kept = dispatcher.cards.kept_by_workers if dispatcher.cards else []
        warnings.filterwarnings("ignore", module=r"ray\.")
        try:
            tune.run(
                _on_its_card(workers.WORKER, allocation, kept) if kept else workers.WORKER,
                name="orchestrator",
                search_alg=source,
                scheduler=_InOrder(),
                num_samples=-1,
                resources_per_trial=None if kept else _bundles(allocation),
                reuse_actors=True,
                callbacks=[_Relay(workers, monitor)],
                # Only the driver uses it, so the nodes need not share it.
                storage_path=scratch,
                trial_dirname_creator=lambda trial: trial.trial_id,
                raise_on_failed_trial=False,
                verbose=0,
            )
        except StoppedUnplaced as stopped:
            dispatcher.end_unplaced(stopped.request)
            return
    if not source.exhausted:
        raise OrchestratorError("Ray Tune stopped before the work was done. `resume` goes on.")
