"""A trial's workers: starting them, calling them all, and ending them."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import FileStore  # type: ignore[attr-defined]

from orchestrator.errors import BadInput, OrchestratorError, WorkerLost
from orchestrator.training.data_parallel.worker import Worker, WorkerInfo
from orchestrator.training.engine import Setup

# Under Tune the driver decides how long to wait. Otherwise Ray would wait for ever.
_SECONDS_TO_FIND_ROOM = 600
_SECONDS_TO_LEARN_THE_CAUSE = 3


class WorkerGroup(ExitStack):
    """Closing it kills the workers, which also die with the process that started them."""

    def __init__(self, workers: int, cpus: float, gpus: float, cards: tuple[str, ...]) -> None:
        """`cards` has one for each worker, or else Ray chooses them."""
        super().__init__()
        self._count, self._cpus, self._gpus, self._cards = workers, cpus, gpus, cards
        self._actors: list[Any] = []
        self.notices: list[str] = []

    def start(self, make_setup: Callable[[], Setup]) -> None:
        self.callback(self._kill)
        # Or else every worker advises against looking for unused weights.
        quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
        kind: Any = ray.remote(
            num_cpus=self._cpus, num_gpus=self._gpus, runtime_env={"env_vars": quiet}
        )(Worker)
        reserved = self._reserved()
        for rank, strategy in enumerate(reserved or ["DEFAULT"] * self._count):
            self._actors.append(
                kind.options(scheduling_strategy=strategy).remote(rank, self._count)
            )
        patience = None if reserved else _SECONDS_TO_FIND_ROOM
        allocated = self._wait(self._calls("ready"), patience)
        if self._cards:
            allocated = [(allocated[0][0], [card]) for card in self._cards]
        self.all("see", allocated)
        places: list[WorkerInfo] = self.all("prepare", make_setup)
        self.notices = sorted({place.no_gpu for place in places if place.no_gpu and self._gpus})
        # NCCL refuses two workers on one card.
        backend = "nccl" if self._gpus >= 1 and not self.notices else "gloo"
        here = ray.get_runtime_context()
        if {place.node for place in places} == {here.get_node_id()}:
            # In Ray's own folder, which is cleared even if this process is killed.
            scratch = tempfile.TemporaryDirectory(
                dir=here.get_temp_dir(), ignore_cleanup_errors=True
            )
            store = partial(FileStore, f"{self.enter_context(scratch)}/store", self._count)
            self.all("join", store, ["127.0.0.1"] * self._count, backend)
        else:
            addresses = [place.address for place in places]
            self.all("join", self.first("serve", addresses[0]), addresses, backend)

    def all(self, method: str, *arguments: Any) -> list[Any]:
        return self._wait(self._calls(method, *arguments))

    def first(self, method: str, *arguments: Any) -> Any:
        return self._wait([self._actors[0].call.remote(method, *arguments)])[0]

    def _calls(self, method: str, *arguments: Any) -> list[Any]:
        return [actor.call.remote(method, *arguments) for actor in self._actors]

    def _wait(self, calls: list[Any], seconds: float | None = None) -> list[Any]:
        """Takes the answers as they come: after one worker's fault, the others wait for ever."""
        answers, waiting = {}, calls
        try:
            while waiting:
                answered, waiting = ray.wait(waiting, timeout=seconds)
                if not answered:
                    raise WorkerLost(f"The cluster had no room for {self._count} workers in time.")
                answers[answered[0]] = ray.get(answered[0])
        except ray.exceptions.RayError as error:
            fault = _as_raised_here(error)
            if isinstance(fault, WorkerLost) and waiting:
                fault = _lack_of_memory(waiting) or fault
            raise fault from None
        return [answers[call] for call in calls]

    def _reserved(self) -> list[Any]:
        """Tune reserves a bundle for each worker. Under `launcher=local` nothing is reserved."""
        # Asking Ray anything would start one with its defaults, which reach outside this machine.
        if not ray.is_initialized():
            raise BadInput("resources.workers: several workers need Ray, and none is running.")
        group = ray.util.get_current_placement_group()
        if group is None:
            return []
        bundles = range(group.bundle_count - self._count, group.bundle_count)
        return [PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles]

    def _kill(self) -> None:
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.pop())


def _lack_of_memory(calls: list[Any]) -> MemoryError | None:
    """A worker that Ray killed for memory is often missed by the others before Ray says why."""
    for call in ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_LEARN_THE_CAUSE)[0]:
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            if isinstance(fault := _as_raised_here(error), MemoryError):
                return fault
    return None


def _as_raised_here(error: ray.exceptions.RayError) -> BaseException:
    detail = str(error).strip().partition("\n")[0]
    if isinstance(error, ray.exceptions.RayTaskError):
        cause: BaseException = error.cause
        if not isinstance(cause, OrchestratorError):
            cause.add_note(error.traceback_str)
        return cause
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return MemoryError("Ray's memory monitor killed one of the workers")
    if getattr(error, "actor_init_failed", False):
        return error
    return WorkerLost(f"One of the workers was lost: {detail}")
