"""`resources.gpus=auto`: how many of a sweep's trials fit on one card."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.config.trial import TrialConfig
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Allocation, choose_allocation
from orchestrator.run.events import Notice
from orchestrator.usercode.importing import active_code

# For longer batches than the ones that were tried, and for a fragmented allocator.
_HEADROOM = 1.5
# What CUDA itself takes for each process.
_CONTEXT_BYTES = 1 << 30


def sweep_allocation(
    config: TrialConfig,
    candidates: Callable[[], Sequence[Any]],
    jobs: int,
    launcher: Launcher,
    tell: Callable[[Notice], None],
    earlier_threads: int | None = None,
) -> Allocation:
    machines = launcher.machines()
    whole = choose_allocation(config, machines, jobs, earlier_threads)
    if choose_allocation(config, machines, jobs, earlier_threads, per_gpu=jobs).gpus == whole.gpus:
        return whole
    per_gpu, reason = _trials_per_gpu(candidates(), launcher)
    allocation = choose_allocation(config, machines, jobs, earlier_threads, per_gpu)
    tell(Notice(f"resources.gpus=auto: {reason}, so each trial gets {allocation.gpus:g} of a GPU."))
    return allocation


def _trials_per_gpu(candidates: Sequence[Any], launcher: Launcher) -> tuple[int, str]:
    if not candidates or not all(
        hasattr(c, "network") and not c.config.trainer for c in candidates
    ):
        return 1, "only the built-in loop's memory can be measured beforehand"
    # Imported here, since other kinds of trial need no PyTorch.
    from orchestrator.trainables.builtin.footprint import largest, measure

    trials, code = [(c.config.to_tree(), c.start) for c in largest(candidates)], active_code()
    try:
        found = launcher.call_on_a_gpu(measure, trials, code and code.to_tree())
    except Exception as error:  # The trial will meet it too, and then record it in full.
        return 1, f"the largest trial failed when it was tried ({type(error).__name__})"
    if found is None:
        return 1, "memory can be measured only on a CUDA device"
    fitting = int(found.free / (_HEADROOM * found.tensors + _CONTEXT_BYTES))
    tensors, free = found.tensors / 2**30, found.free / 2**30
    return max(
        fitting, 1
    ), f"the largest trial takes {tensors:.2f} GiB, and {free:.1f} GiB are free"
