"""Keeps an eye on the nodes while Tune runs, and decides what a failed worker means."""

import time
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import OrchestratorError
from orchestrator.launch.actors import Actors
from orchestrator.launch.capacity import Capacity
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.installations import Installations
from orchestrator.launch.reach import DataWatch
from orchestrator.launch.resources import Grant
from orchestrator.launch.session import cluster_machines
from orchestrator.trial.events import Job

_LOOK_EVERY_SECONDS = 1
# Where there is room, Ray replaces a lost part of a placement group at once.
_SECONDS_TO_REPLACE = 5


class Watch:
    def __init__(
        self, dispatcher: Dispatcher, grant: Grant, config: TrialConfig | None, actors: Actors
    ) -> None:
        """`config` is None on a private Ray, whose one node never changes."""
        self._dispatcher, self._grant, self._actors = dispatcher, grant, actors
        self._capacity = Capacity(grant, config.cluster, dispatcher.say) if config else None
        self._data = DataWatch(config) if config else None
        self._incomplete_since: dict[Any, float] = {}
        self._installations = Installations()
        self._next_look = 0.0

    @property
    def slots(self) -> int:
        return (self._capacity or self._grant).slots

    def look(self) -> None:
        now = time.monotonic()
        if self._capacity and self._data and now >= self._next_look and self._dispatcher.running:
            self._next_look = now + _LOOK_EVERY_SECONDS
            self._installations.check(wait=False)
            self._data.check()
            if self._grant.workers > 1 or self._grant.actors:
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
        error = self._actors.last_failure
        lines = str(error).strip().splitlines() or [repr(error)]
        if isinstance(error, OutOfMemoryError):
            self._dispatcher.out_of_memory(job, "Ray's memory monitor killed its worker")
            return
        if isinstance(error, RayActorError) and error.actor_init_failed:
            if self._capacity:
                self._installations.check(wait=True)
            raise OrchestratorError(
                f"A worker cannot start, and would not on another try: {lines[-1]}\n"
                "Mend the installation on its node, then `resume`. Ray says:\n" + "\n".join(lines)
            )
        self._dispatcher.lost(job, lines[-1])
