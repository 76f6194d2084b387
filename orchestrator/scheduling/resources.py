"""What each trial gets, given what the machines have."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from orchestrator.config import RunConfig
from orchestrator.errors import BadInput

# Beyond this, more threads no longer speed up one model.
_MOST_AUTO_CPUS = 16


@dataclass(frozen=True)
class Machine:
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU(s) and {self.gpus:g} GPU(s)"


@dataclass(frozen=True)
class Grant:
    cpus: float
    gpus: float
    # How many trials run at once.
    slots: int
    # The CPUs of each of the engine's actors. If there are any, the trial itself takes none.
    actors: tuple[float, ...] = ()

    @property
    def threads(self) -> int:
        return max(int(self.cpus), 1)


def this_machine() -> Machine:
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, max(int(quota) // int(period), 1))
    return Machine(cpus, torch.cuda.device_count())


def choose_grant(
    config: RunConfig, machines: list[Machine], jobs: int = 1, earlier_threads: int | None = None
) -> Grant:
    """`jobs` is how many could run at once. A resume prefers its earlier thread count."""
    asked = config.resources
    if asked.workers > 1:
        raise BadInput(f"resources.workers: a model trains on one worker, not {asked.workers}.")
    jobs = 1 if config.launcher == "local" else min(jobs, config.sweep.max_concurrent or jobs)
    if actors := tuple(config.engine.actors()):
        return _grant_for_actors(actors, machines, jobs)
    gpus = float(any(m.gpus >= 1 for m in machines)) if asked.gpus is None else asked.gpus
    fitting = [m for m in machines if m.gpus >= gpus and m.cpus >= (asked.cpus or 1)]
    if not fitting:
        key = "gpus" if all(machine.gpus < gpus for machine in machines) else "cpus"
        raise BadInput(
            f"resources.{key}: a trial asks for {Machine(asked.cpus or 1, gpus)}, but there is "
            f"only {'; '.join(dict.fromkeys(map(str, machines)))}. Ask for less."
        )
    if gpus:
        jobs = min(jobs, sum(int(machine.gpus / gpus + 1e-9) for machine in fitting))
    largest = max(machine.cpus for machine in fitting)
    share = max(sum(machine.cpus for machine in fitting) // jobs, 1)
    cpus = asked.cpus or min(earlier_threads or min(share, _MOST_AUTO_CPUS), largest)
    return Grant(cpus, gpus, min(jobs, sum(int(m.cpus / cpus + 1e-9) for m in fitting)))


def _grant_for_actors(actors: tuple[float, ...], machines: list[Machine], jobs: int) -> Grant:
    free, slots = [machine.cpus for machine in machines], 0
    while slots < jobs and _place(actors, free):
        slots += 1
    if not slots:
        raise BadInput(
            f"engine: its {len(actors)} processes need {sum(actors):g} CPU(s) together, but there "
            f"is only {'; '.join(map(str, machines))}. Lower engine.workers."
        )
    return Grant(0, 0, slots, actors)


def _place(actors: tuple[float, ...], free: list[float]) -> bool:
    for cpus in sorted(actors, reverse=True):
        roomiest = free.index(max(free))
        if free[roomiest] + 1e-9 < cpus:
            return False
        free[roomiest] -= cpus
    return True
