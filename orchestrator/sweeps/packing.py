"""`resources.gpus=auto`: a sweep's trials share a card as lanes, or else as processes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from orchestrator.config.trial import TrialConfig
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Allocation, choose_allocation
from orchestrator.run.events import Notice
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import CheckedConfig

# For longer batches than the ones that were tried, and for a fragmented allocator.
_HEADROOM = 1.5
# What CUDA itself takes for each process.
_CONTEXT_BYTES = 1 << 30


def sweep_allocation(
    config: TrialConfig,
    candidates: Callable[[], Sequence[CheckedConfig]],
    jobs: int,
    launcher: Launcher,
    tell: Callable[[Notice], None],
    earlier_threads: int | None = None,
) -> Allocation:
    machines = launcher.machines()
    whole = choose_allocation(config, machines, jobs, earlier_threads)
    most = min(jobs, config.sweep.max_concurrent or jobs)
    if whole.gpus and most > 1 and _have_lanes([config]):
        candidates = cache(candidates)
        if _have_lanes(candidate.config for candidate in candidates()):
            return replace(whole, lanes=most)
    if choose_allocation(config, machines, jobs, earlier_threads, per_gpu=jobs).gpus == whole.gpus:
        return whole
    per_gpu, reason = _trials_per_gpu(candidates(), launcher)
    allocation = choose_allocation(config, machines, jobs, earlier_threads, per_gpu)
    tell(Notice(f"resources.gpus=auto: {reason}, so each trial gets {allocation.gpus:g} of a GPU."))
    return allocation


def _have_lanes(configs: Iterable[TrialConfig]) -> bool:
    """A time limit is for a trial that has its process and its card to itself."""
    return all(
        config.resources.gpus in (None, "auto")
        and config.resources.workers == 1
        and not (config.actors or config.trial.max_minutes)
        and trainable_of(config).shares_process(config)
        for config in configs
    )


def _trials_per_gpu(candidates: Sequence[CheckedConfig], launcher: Launcher) -> tuple[int, str]:
    trainables = [trainable_of(candidate.config) for candidate in candidates]
    if not trainables or not all(trainable.MEASURES_MEMORY for trainable in trainables):
        return 1, "only the built-in loop's memory can be measured beforehand"
    try:
        measured = trainables[0].measure_memory(candidates, launcher.call_on_a_gpu)
    except Exception as error:  # The trial will meet it too, and then record it in full.
        return 1, f"the largest trial failed when it was tried ({type(error).__name__})"
    if measured is None:
        return 1, "memory can be measured only on a CUDA device"
    taken, free = measured
    reason = f"the largest trial takes {taken / 2**30:.2f} GiB, and {free / 2**30:.1f} GiB are free"
    return max(int(free / (_HEADROOM * taken + _CONTEXT_BYTES)), 1), reason
