"""Follows how many trials a cluster can hold as its nodes come and go."""

from collections.abc import Callable

from orchestrator.config.trial import ClusterConfig
from orchestrator.errors import OrchestratorError
from orchestrator.launch.resources import Grant, Machine, listing

# A placement takes a moment even on an idle cluster.
_BUSY_AFTER_SECONDS = 10


class Capacity:
    def __init__(self, grant: Grant, cluster: ClusterConfig, say: Callable[[str], None]) -> None:
        self._grant, self._cluster, self._say = grant, cluster, say
        self._no_room_since: float | None = None
        self._unplaced_since: float | None = None
        self._said_busy = False
        # How many trials to have under way.
        self.slots = grant.slots

    def update(self, machines: list[Machine], placed: bool, now: float) -> None:
        """`placed` says whether any trial has its resources. Raises when waiting is in vain."""
        room = self._grant.room_on(machines)
        # An autoscaler adds nodes only for trials that wait.
        waiting = max(room // 2, 1) if self._cluster.autoscales else 0
        self.slots = max(min(room + waiting, self._grant.most_slots), 1)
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
        lack = f"A trial needs {self._grant.needs}, but the cluster has only {listing(machines)}."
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
            self._say(f"The cluster is busy. Waiting for {self._grant.needs} to come free.")
