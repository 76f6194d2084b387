"""`resources.gpus=auto`: a sweep's trials share a card as lanes, or else as processes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from orchestrator.config.trial import TrialConfig
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Allocation, choose_allocation
from orchestrator.run.events import Notice
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import CheckedConfig

# Processes take turns on a card, so more would only wait for it.
_MOST_PER_GPU = 16
_UNWATCHED = (
    "resources.gpus=auto: each trial gets a whole GPU, since NVML cannot watch these cards from "
    "here. A fraction, such as 0.25, shares them."
)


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
    if not (whole.gpus and most > 1 and _may_share(config)):
        return whole
    if _have_lanes([config]) and _have_lanes(candidate.config for candidate in candidates()):
        return replace(whole, lanes=most)
    if not (cards := launcher.watched_cards()):
        if config.resources.gpus == "auto":
            tell(Notice(_UNWATCHED))
        return whole
    if all(use.is_exclusive for use in cards.values()):
        return whole
    packed = choose_allocation(config, machines, jobs, earlier_threads, per_gpu=_MOST_PER_GPU)
    return replace(packed, gpus=whole.gpus, sharing=min(packed.slots, _MOST_PER_GPU))


def _may_share(config: TrialConfig) -> bool:
    """A time limit is for a trial that has its card to itself."""
    return (
        config.resources.gpus in (None, "auto")
        and config.resources.workers == 1
        and not (config.actors or config.trial.max_minutes)
    )


def _have_lanes(configs: Iterable[TrialConfig]) -> bool:
    return all(_may_share(c) and trainable_of(c).shares_process(c) for c in configs)
