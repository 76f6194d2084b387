"""What each trial gets, given what the machines have."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from orchestrator.config import RunConfig
from orchestrator.errors import BadInput
from orchestrator.trial.events import Share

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
    # With several, each gets `cpus` and `gpus`, and the trial itself takes none.
    workers: int = 1

    @property
    def share(self) -> Share:
        return Share(self.cpus, self.gpus, self.workers)

    @property
    def threads(self) -> int:
        return self.share.threads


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
    asked, workers = config.resources, config.resources.workers
    jobs = 1 if config.launcher == "local" else min(jobs, config.sweep.max_concurrent or jobs)
    if actors := tuple(config.engine.actors()):
        return _grant_for_actors(actors, machines, jobs)
    gpus = float(any(m.gpus >= 1 for m in machines)) if asked.gpus is None else asked.gpus
    least = Machine(asked.cpus or 1, gpus)
    if _room(machines, least) < workers:
        raise _too_much(least, workers, machines)
    wanted = min(jobs, _room(machines, least) // workers) * workers
    most = earlier_threads or _MOST_AUTO_CPUS
    cpus = asked.cpus or next(
        cpus
        for cpus in range(most, 0, -1)
        if _room(machines, Machine(cpus, gpus)) >= (workers if earlier_threads else wanted)
    )
    slots = min(jobs, _room(machines, Machine(cpus, gpus)) // workers)
    return Grant(cpus, gpus, slots, workers=workers)


def _room(machines: list[Machine], each: Machine) -> int:
    """For how many workers. A fraction of a GPU never spans two cards."""

    def on(machine: Machine) -> int:
        by_cpus = int(machine.cpus / each.cpus + 1e-9)
        if not each.gpus:
            return by_cpus
        return min(by_cpus, int(machine.gpus) * int(1 / each.gpus + 1e-9))

    return sum(map(on, machines))


def _too_much(each: Machine, workers: int, machines: list[Machine]) -> BadInput:
    key = "gpus" if all(machine.gpus < each.gpus for machine in machines) else "cpus"
    key = "workers" if _room(machines, each) else key
    request = f"{workers} workers with {each} each" if workers > 1 else each
    there = [f"{m}" + f" on each of {n} nodes" * (n > 1) for m, n in Counter(machines).items()]
    return BadInput(
        f"resources.{key}: a trial asks for {request}, but there is only {'; '.join(there)}. "
        "Ask for less."
    )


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
