"""Keeps as many Slurm jobs as the trials can use, and gives back the rest."""

import math
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress

import ray

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.session import head_session, trusted_folder
from orchestrator.launch.slurm.commands import SQUEUE_SECONDS, JobState, SlurmError, own_address
from orchestrator.launch.slurm.jobs import Jobs

_RETRY_SECONDS = 30
# A lull, as between two generations, should not cost a job its place in Slurm's queue.
_IDLE_SECONDS = 20
_MOST_FAILED_STARTS = 3
# Not the job's own fault.
_ENDED_BY_OTHERS = ("CANCELLED", "PREEMPTED", "NODE_FAIL")


@contextmanager
def slurm_pool(config: TrialConfig) -> Iterator["Pool"]:
    """Submits the first job, so that a refusal comes before any run is made."""
    if ray.is_initialized():
        raise BadInput("launcher=slurm starts a Ray of its own. Call ray.shutdown() first.")
    token = secrets.token_hex(32)
    with (
        head_session(own_address(config.cluster.slurm.partition), token) as head,
        closing(Jobs(config, head, token, trusted_folder())) as jobs,
    ):
        jobs.submit()
        yield Pool(jobs, config.cluster.wait_minutes)


class Pool:
    def __init__(self, jobs: Jobs, wait_minutes: float) -> None:
        self._jobs, self._patience = jobs, 60 * wait_minutes
        self.size = jobs.size
        self._needed_at: dict[str, float] = {}
        self._next_squeue = self._next_sbatch = -math.inf
        self._refused_since: float | None = None
        self._failed_starts = 0
        self._joined: set[str] = set()
        self._status = ""

    def adjust(self, wanted: int, busy_nodes: Collection[str], dispatcher: Dispatcher) -> bool:
        """Aims at so many jobs. Returns whether it gave any back."""
        now, nodes, say = time.monotonic(), ray.nodes(), dispatcher.say
        if joined := {node["NodeName"] for node in nodes} - self._joined:
            self._joined |= joined
            self._failed_starts = 0
        up = {node["NodeName"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")}
        busy = {node["NodeName"] for node in nodes if node["NodeID"] in busy_nodes}
        if now >= self._next_squeue:
            self._next_squeue = now + SQUEUE_SECONDS
            self._follow(bool(up), now, dispatcher)
        if now >= self._next_sbatch:
            self._grow(wanted, now, say)
        self._tell(up, say)
        return self._shrink(wanted, up, busy, now)

    def _follow(self, any_up: bool, now: float, dispatcher: Dispatcher) -> None:
        ended: dict[str, JobState] = {}
        before, say = self._jobs.live, dispatcher.say
        with suppress(SlurmError):  # The trials do not need the controller.
            ended = self._jobs.refresh()
        for job, state in (self._jobs.live | ended).items():
            is_requeued = state.state == "PENDING" != before.get(job, state).state
            if job in self._joined and (is_requeued or state.state in _ENDED_BY_OTHERS):
                dispatcher.excuse_deaths()
        for job, state in ended.items():
            say(f"Slurm job {job} has ended: {state.state}.")
            if job in self._joined or state.state in _ENDED_BY_OTHERS:
                continue
            self._failed_starts += 1
            if self._failed_starts < _MOST_FAILED_STARTS:
                continue
            fault = (
                f"{self._failed_starts} Slurm jobs in a row ended before they joined Ray, the last "
                f"of them {job}. {self._jobs.last_words(job)}"
            )
            if not any_up:
                raise OrchestratorError(fault)
            self._next_sbatch = now + _RETRY_SECONDS * self._failed_starts
            say(fault)
        for job, state in self._jobs.live.items():
            if state.never_starts and not any_up:
                raise BadInput(
                    f"cluster.slurm: Slurm would never start job {job}, for the reason "
                    f"{state.reason}. Ask for something else with `resume`."
                )

    def _grow(self, wanted: int, now: float, say: Callable[[str], None]) -> None:
        try:
            while len(self._jobs.live) < wanted:
                self._jobs.submit()
                self._refused_since = None
        except SlurmError as error:  # The same request has passed before, so this may not last.
            self._next_sbatch = now + _RETRY_SECONDS
            if self._refused_since is None:
                say(f"{error}\nIt will be asked again.")
            if self._refused_since is None or self._jobs.live:
                self._refused_since = now
            elif now - self._refused_since >= self._patience:
                raise OrchestratorError(f"{error}\ncluster.wait_minutes have passed.") from None

    def _shrink(self, wanted: int, up: set[str], busy: set[str], now: float) -> bool:
        live = self._jobs.live
        order = sorted(live, key=lambda job: (job not in busy, job not in up, int(job)))
        needed = busy | set(order[:wanted])
        self._needed_at = {j: now if j in needed else self._needed_at.get(j, now) for j in live}
        if idle := [job for job in live if now - self._needed_at[job] > _IDLE_SECONDS]:
            self._needed_at |= dict.fromkeys(idle, now)
            with suppress(SlurmError):
                self._jobs.cancel(idle)
        return bool(idle)

    def _tell(self, up: set[str], say: Callable[[str], None]) -> None:
        waiting = [state for job, state in self._jobs.live.items() if job not in up]
        reasons = sorted({state.reason for state in waiting if state.state == "PENDING"} - {"None"})
        status = f"Slurm jobs of {self.size}: {len(up)} joined, {len(waiting)} waiting"
        status += f" ({', '.join(reasons)})." if reasons else "."
        if status != self._status:
            self._status = status
            say(status)
