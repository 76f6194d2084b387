"""What each trial gets, given what the machines have."""

import logging
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from orchestrator.cards import find_cards
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput
from orchestrator.run.events import WorkerResources
from orchestrator.trainables import trainable_of

# Beyond this, more threads no longer speed up one model.
_MOST_AUTO_CPUS = 16
_CGROUP = Path("/sys/fs/cgroup")
# Where versions 2 and 1 of cgroups keep a container's quota, and then its period.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


@dataclass(frozen=True)
class Machine:
    cpus: float
    gpus: float
    # Only a cluster can grow.
    in_cluster: bool = False

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU(s) and {self.gpus:g} GPU(s)"


@dataclass(frozen=True)
class Allocation:
    cpus: float
    gpus: float
    # How many workers train at once.
    slots: int
    # The CPUs of each of the engine's actors. If there are any, the trial itself takes none.
    actors: tuple[float, ...] = ()
    # With several, each gets `cpus` and `gpus`, and the trial itself takes none.
    workers: int = 1
    # How many trials could run at once, if more nodes came.
    most_slots: int = 1
    # If each slot is a card that holds several trials: the most of them on all cards together.
    lanes: int = 0
    # The most processes on a card, if they may share it as far as it has room.
    sharing: int = 1

    @property
    def resources(self) -> WorkerResources:
        return WorkerResources(self.cpus, self.gpus, self.workers)

    @property
    def threads(self) -> int:
        return self.resources.threads

    @property
    def needs(self) -> str:
        if self.actors:
            return f"{sum(self.actors):g} CPU(s) for its {len(self.actors)} processes"
        each = Machine(self.cpus, self.gpus)
        return f"{self.workers} workers with {each} each" if self.workers > 1 else str(each)

    def room_on(self, machines: list[Machine]) -> int:
        """For how many trials, up to `most_slots`."""
        if not self.actors:
            room = _room(machines, Machine(self.cpus, self.gpus)) // self.workers
            return min(room, self.most_slots)
        free, room = [machine.cpus for machine in machines], 0
        while room < self.most_slots and _pack(self.actors, free):
            room += 1
        return room


def this_machine(for_pytorch: bool = True, wants_gpu: bool = False) -> Machine:
    """With `wants_gpu`, CUDA_VISIBLE_DEVICES is believed even where no card can be found."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                cpus = min(cpus, max(int(quota) // int(period), 1))
    if not for_pytorch:  # The trial's own libraries decide what it can do with them.
        return Machine(cpus, _visible_cards(wants_gpu))
    from orchestrator.training.gpus import usable_gpus

    return Machine(cpus, usable_gpus())


def _visible_cards(is_wanted: bool) -> int:
    from orchestrator.nvml import use_of  # scripts/train_bare.py does without its libraries.

    present = len(find_cards())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA reads up to the first name that is none.
    names = list(takewhile(lambda name: name.strip()[:1].isalnum(), visible.split(",")))
    # nvidia-smi lists neither slices of a card nor another maker's cards, and may have failed.
    if "MIG-" in visible or (not present and (is_wanted or any(map(use_of, names)))):
        return len(names)
    return min(present, len(names))


def choose_allocation(
    config: TrialConfig,
    machines: list[Machine],
    jobs: int = 1,
    earlier_threads: int | None = None,
    per_gpu: int = 1,
) -> Allocation:
    """`jobs` is how many could run at once. A resume prefers its earlier thread count.

    With `per_gpu`, up to so many trials may share a card.
    """
    asked, workers = config.resources, config.resources.workers
    jobs = 1 if config.launcher == "local" else min(jobs, config.sweep.max_concurrent or jobs)
    if actors := tuple(config.actors):
        allocation = Allocation(0, 0, 1, actors, most_slots=jobs)
    else:
        has_gpu = any(machine.gpus >= 1 and machine.cpus for machine in machines)
        gpus = float(has_gpu) if asked.gpus in (None, "auto") else float(asked.gpus or 0)
        gpus /= per_gpu
        if asked.gpus != 0 and not machines[0].in_cluster and trainable_of(config).NEEDS_PYTORCH:
            _tell_of_unused_cards()
        cpus = asked.cpus or _cpus_for(machines, gpus, workers, jobs, earlier_threads)
        allocation = Allocation(cpus, gpus, 1, workers=workers, most_slots=jobs)
    if room := allocation.room_on(machines):
        return replace(allocation, slots=room)
    if not (config.cluster.autoscales and machines[0].in_cluster):
        raise _too_much(allocation, machines, config.launcher)
    if actors:
        return allocation
    if asked.gpus in (None, "auto") and not any(machine.cpus for machine in machines):
        raise BadInput(
            "resources.gpus: no worker is up to show whether this cluster has GPUs. Set it to "
            "what a trial needs, such as 1 or 0, so that the autoscaler starts the right nodes."
        )
    return replace(allocation, cpus=asked.cpus or earlier_threads or 1)


@cache
def _tell_of_unused_cards() -> None:
    from orchestrator.training.gpus import gpu_trouble

    if trouble := gpu_trouble():
        logging.getLogger("orchestrator").warning("%s", trouble)


def _cpus_for(
    machines: list[Machine], gpus: float, workers: int, jobs: int, earlier_threads: int | None
) -> int:
    """The most for each worker that leaves room for as many trials as one each would."""
    trials = 1 if earlier_threads else min(jobs, _room(machines, Machine(1, gpus)) // workers)
    counts = range(earlier_threads or _MOST_AUTO_CPUS, 0, -1)
    wanted = max(trials, 1) * workers
    return next((cpus for cpus in counts if _room(machines, Machine(cpus, gpus)) >= wanted), 1)


def listing(machines: list[Machine]) -> str:
    """Leaves out a head that takes no work."""
    counts = Counter([machine for machine in machines if machine.cpus or machine.gpus] or machines)
    return "; ".join(f"{m} on each of {n} nodes" if n > 1 else str(m) for m, n in counts.items())


def _room(machines: list[Machine], each: Machine) -> int:
    """For how many workers. A fraction of a GPU never spans two cards."""

    def on(machine: Machine) -> int:
        by_cpus = int(machine.cpus / each.cpus + 1e-9)
        if not each.gpus:
            return by_cpus
        if each.gpus > 1:
            return min(by_cpus, int(machine.gpus // each.gpus))
        return min(by_cpus, int(machine.gpus) * int(1 / each.gpus + 1e-9))

    return sum(map(on, machines))


def _too_much(allocation: Allocation, machines: list[Machine], launcher: str) -> BadInput:
    there = f"there is only {listing(machines)}"
    wait = ", or set cluster.autoscales=true to wait for nodes" if machines[0].in_cluster else ""
    if launcher == "slurm":
        wait = ", or raise cluster.slurm.cpus, cluster.slurm.gpus or cluster.slurm.max_jobs"
    if allocation.actors:
        return BadInput(
            f"engine: its {len(allocation.actors)} processes need {sum(allocation.actors):g} "
            f"CPU(s) together, but {there}. Lower engine.workers{wait}."
        )
    key = "gpus" if all(machine.gpus < allocation.gpus for machine in machines) else "cpus"
    key = "workers" if _room(machines, Machine(allocation.cpus, allocation.gpus)) else key
    return BadInput(
        f"resources.{key}: a trial asks for {allocation.needs}, but {there}. Ask for less{wait}."
    )


def _pack(actors: tuple[float, ...], free: list[float]) -> bool:
    for cpus in sorted(actors, reverse=True):
        roomiest = free.index(max(free))
        if free[roomiest] + 1e-9 < cpus:
            return False
        free[roomiest] -= cpus
    return True
