"""Follows the cluster while Tune runs, and decides what a failed worker means."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import OrchestratorError
from orchestrator.launch.capacity import Capacity
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.joining import connect
from orchestrator.launch.node_checks import DataCheck, InstallationCheck
from orchestrator.launch.ray_private import TuneActors
from orchestrator.launch.resources import Grant
from orchestrator.launch.session import cluster_machines
from orchestrator.trial.events import Job

_POLL_SECONDS, _HEAD_POLL_SECONDS = 1, 2
# Where there is room, Ray replaces a lost part of a placement group at once.
_SECONDS_TO_REPLACE = 5


class Monitor:
    def __init__(
        self, dispatcher: Dispatcher, grant: Grant, config: TrialConfig | None, actors: TuneActors
    ) -> None:
        """`config` is None on a private Ray, whose one node never changes."""
        self._dispatcher, self._grant, self._actors = dispatcher, grant, actors
        self._capacity = Capacity(grant, config.cluster, dispatcher.say) if config else None
        self._data = DataCheck(config) if config else None
        self._incomplete_since: dict[Any, float] = {}
        self._installations = InstallationCheck()
        self._next_poll = 0.0

    @property
    def slots(self) -> int:
        return (self._capacity or self._grant).slots

    def poll(self) -> None:
        now = time.monotonic()
        if self._capacity and self._data and now >= self._next_poll and self._dispatcher.running:
            self._next_poll = now + _POLL_SECONDS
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


@contextmanager
def head_monitored(address: str, resume_command: Callable[[], str]) -> Iterator[None]:
    """Says how to go on if the head is lost, from a thread, as the main one is then stuck."""
    over = threading.Event()

    def keep_watch() -> None:
        was_there = True
        while not over.wait(_HEAD_POLL_SECONDS):
            is_there = _listens(address)
            if was_there and not is_there and not over.is_set():
                logging.getLogger("orchestrator").warning(
                    "Ray's head at %s does not answer. Unless it comes back, Ray ends this "
                    "command, by default after 60 s. To go on in another cluster: %s",
                    address,
                    resume_command(),
                )
            was_there = is_there

    threading.Thread(target=keep_watch, name="head", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _listens(address: str) -> bool:
    try:
        connect(address).close()
    except OSError:
        return False
    return True
