"""Follows the cluster while Tune runs, and decides what a failed worker means."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from orchestrator.config.trial import ClusterConfig, TrialConfig
from orchestrator.errors import OrchestratorError
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.node_checks import DataCheck, InstallationCheck
from orchestrator.launch.ray_private import TuneActors
from orchestrator.launch.resources import Allocation, Machine, listing
from orchestrator.launch.session import cluster_machines, connect
from orchestrator.launch.slurm.pool import Pool
from orchestrator.run.events import Job
from orchestrator.store.runs import StopRequest

_POLL_SECONDS, _HEAD_POLL_SECONDS = 1, 2
# Where there is room, Ray replaces a lost part of a placement group at once.
_SECONDS_TO_REPLACE = 5
# A placement takes a moment even on an idle cluster.
_BUSY_AFTER_SECONDS = 10


class StoppedUnplaced(Exception):
    """The user has asked for a stop, and there is no worker to hear of it."""

    def __init__(self, request: StopRequest) -> None:
        self.request = request


class Capacity:
    """How many trials a cluster can hold, as its nodes come and go."""

    def __init__(
        self, allocation: Allocation, cluster: ClusterConfig, say: Callable[[str], None]
    ) -> None:
        self._allocation, self._cluster, self._say = allocation, cluster, say
        self._no_room_since: float | None = None
        self._unplaced_since: float | None = None
        self._said_busy = False
        # How many trials to have under way.
        self.slots = allocation.slots

    def update(self, machines: list[Machine], placed: bool, now: float) -> None:
        """`placed` says whether any trial has its resources. Raises when waiting is in vain."""
        room = self._allocation.room_on(machines)
        # An autoscaler adds nodes only for trials that wait.
        waiting = max(room // 2, 1) if self._cluster.autoscales else 0
        self.slots = max(min(room + waiting, self._allocation.most_slots), 1)
        if not room:
            self._unplaced_since = None
            self._wait_for_nodes(machines, now)
            return
        if self._no_room_since is not None:
            self._no_room_since = None
            self._say("The cluster now has room.")
        self._note_busy(placed, now)

    def _wait_for_nodes(self, machines: list[Machine], now: float) -> None:
        minutes, autoscales = self._cluster.wait_minutes, self._cluster.autoscales
        lack = (
            f"A trial needs {self._allocation.needs}, but the cluster has only {listing(machines)}."
        )
        if self._no_room_since is None:
            self._no_room_since = now
            how_long = "the autoscaler" if autoscales else f"nodes, at most {minutes:g} minute(s)"
            self._say(f"{lack} Waiting for {how_long}.")
        if not autoscales and now - self._no_room_since >= 60 * minutes:
            raise OrchestratorError(
                f"{lack} No node came within cluster.wait_minutes={minutes:g}. Resume when they "
                "are back, or with smaller resources."
            )

    def _note_busy(self, placed: bool, now: float) -> None:
        if placed:
            self._unplaced_since, self._said_busy = None, False
        elif self._unplaced_since is None:
            self._unplaced_since = now
        elif now - self._unplaced_since > _BUSY_AFTER_SECONDS and not self._said_busy:
            self._said_busy = True
            self._say(f"The cluster is busy. Waiting for {self._allocation.needs} to come free.")


class SlurmCapacity:
    """The same where the nodes have to be asked for. `allocation` is for all of them together."""

    def __init__(
        self, allocation: Allocation, pool: Pool, dispatcher: Dispatcher, actors: TuneActors
    ) -> None:
        self._allocation, self._pool = allocation, pool
        self._dispatcher, self._actors = dispatcher, actors
        self.slots = 1

    def update(self, machines: list[Machine], placed: bool, now: float) -> None:
        allocation, trials, jobs = self._allocation, self._actors.in_demand, 0
        self.slots = max(allocation.room_on(machines), 1)
        # Jobs may wait for hours, so all that could be used are asked for at once.
        if trials < allocation.slots and self._dispatcher.has_work():
            trials = allocation.slots
        while allocation.room_on([self._pool.size] * jobs) < min(trials, allocation.slots):
            jobs += 1
        gave_back = self._pool.adjust(jobs, self._actors.busy_nodes(), self._dispatcher)
        self._actors.keep_a_spare(not gave_back)


class Monitor:
    def __init__(
        self,
        dispatcher: Dispatcher,
        allocation: Allocation,
        config: TrialConfig | None,
        actors: TuneActors,
        pool: Pool | None = None,
    ) -> None:
        """`config` is None on a private Ray, whose one node never changes."""
        self._dispatcher, self._allocation, self._actors = dispatcher, allocation, actors
        self._capacity: Capacity | SlurmCapacity | None = None
        if pool:
            self._capacity = SlurmCapacity(allocation, pool, dispatcher, actors)
        elif config:
            self._capacity = Capacity(allocation, config.cluster, dispatcher.say)
        self._data = DataCheck(config) if config else None
        self._incomplete_since: dict[Any, float] = {}
        self._installations = InstallationCheck()
        self._next_poll = 0.0

    @property
    def slots(self) -> int:
        return (self._capacity or self._allocation).slots

    def poll(self) -> None:
        now = time.monotonic()
        if self._capacity and self._data and now >= self._next_poll and self._dispatcher.running:
            self._next_poll = now + _POLL_SECONDS
            if not self._actors.any_placed and (request := self._dispatcher.stop_request()):
                raise StoppedUnplaced(request)
            self._installations.check(wait=False)
            self._data.check()
            if self._allocation.workers > 1 or self._allocation.actors:
                self._break_up_incomplete(now)
            self._capacity.update(cluster_machines(), self._actors.any_placed, now)

    def _break_up_incomplete(self, now: float) -> None:
        """Trials that each keep a part of what they need would wait for one another for ever."""
        earlier = self._incomplete_since
        self._incomplete_since = {a: earlier.get(a, now) for a in self._actors.missing_a_node()}
        for actor, since in self._incomplete_since.items():
            if now - since >= _SECONDS_TO_REPLACE:
                ray.kill(actor)

    def failed(self, job: Job) -> None:
        if isinstance(self._actors.last_failure, OutOfMemoryError):
            self._dispatcher.out_of_memory(job, "Ray's memory monitor killed its worker")
        else:
            self._dispatcher.lost(job, self._last_failure()[-1])

    def _last_failure(self) -> list[str]:
        error = self._actors.last_failure
        return str(error).strip().splitlines() or [repr(error)]

    def require_startable(self) -> None:
        """After a worker's failure."""
        error, lines = self._actors.last_failure, self._last_failure()
        if isinstance(error, RayActorError) and error.actor_init_failed:
            if self._capacity:
                self._installations.check(wait=True)
            raise OrchestratorError(
                f"A worker cannot start, and would not on another try: {lines[-1]}\n"
                "Mend the installation on its node, then `resume`. Ray says:\n" + "\n".join(lines)
            )


@contextmanager
def head_monitored(address: str, resume_command: Callable[[], str]) -> Iterator[None]:
    """Says how to go on if the head is lost, from a thread, as the main one is then stuck."""
    over = threading.Event()

    def keep_watch() -> None:
        was_there = True
        while not over.wait(_HEAD_POLL_SECONDS):
            try:
                connect(address).close()
            except OSError:
                if was_there and not over.is_set():
                    logging.getLogger("orchestrator").warning(
                        "Ray's head at %s does not answer. Unless it comes back, Ray ends this "
                        "command, by default after 60 s. To go on in another cluster: %s",
                        address,
                        resume_command(),
                    )
                was_there = False
            else:
                was_there = True

    threading.Thread(target=keep_watch, name="head", daemon=True).start()
    try:
        yield
    finally:
        over.set()
