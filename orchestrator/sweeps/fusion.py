"""The fixed rule behind `sweep.fuse=auto`."""

import math
from collections.abc import Sequence

from orchestrator.errors import UserCodeError
from orchestrator.launch.isolation import contained
from orchestrator.launch.resources import Allocation
from orchestrator.store.sweeps import Fusion
from orchestrator.sweeps.points import identity
from orchestrator.sweeps.searchers.choosing import searcher_of
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import Tree

_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 32
# A searcher that learns sees results at least this often, however large its batches.
_FEWEST_ROUNDS = 8


def frame(config: Tree) -> str:
    """Equal for trials that can share a stack."""
    own = {"seed": None, "schedule": None, "optim": config["optim"].get("name")}
    return identity(config | own)


def obstacle(candidate: CheckedConfig) -> str | None:
    """Why a trial trains alone, if it must."""
    try:
        with contained(candidate.config):
            return trainable_of(candidate.config).stacking_obstacle(candidate)
    except UserCodeError as error:  # Its own trial meets that again, and fails alone.
        return str(error)


def decide_fusion(
    candidates: Sequence[CheckedConfig], points: int, allocation: Allocation
) -> Fusion:
    """`candidates` are the grid, or a sample of the space, of a sweep of `points` points."""
    settings, sample = candidates[0].config.sweep, candidates[:1024]
    if settings.fuse == "off":
        return Fusion(reason="off: sweep.fuse=off")
    if allocation.workers > 1:
        return Fusion(reason="off: each trial has several workers")
    if allocation.gpus:
        return Fusion(reason="off: trials are stacked only on a CPU")
    if settings.target is not None:
        return Fusion(reason="off: a stack would train on past sweep.target")
    if all(obstacle(candidate) for candidate in sample):
        return Fusion(reason=f"off: {obstacle(sample[0])}")
    frames = len({frame(candidate.config.to_tree()) for candidate in sample})
    searcher = searcher_of(settings)
    # A sample in which most points differ has an interval on a key that members must share.
    endless = not searcher.EXHAUSTIVE and frames > len(sample) / 3
    at_once = min(points, settings.trials or 0) // _FEWEST_ROUNDS if searcher.LEARNS else points
    if endless or at_once // frames * settings.repeats < _FEWEST_MEMBERS:
        at_once = frames = 1
    limit = settings.max_concurrent or math.inf
    most = min(settings.repeats * (at_once // frames), limit, _MOST_MEMBERS)
    if most < _FEWEST_MEMBERS:
        return Fusion(reason=f"off: fewer than {_FEWEST_MEMBERS} trials could share a stack")
    # The machines decide the width, and never whether trials are fused.
    shared = at_once // frames if searcher.LEARNS and at_once > 1 else points
    per_slot = min(shared * settings.repeats, limit) / allocation.slots
    width = math.ceil(min(most, max(per_slot, _FEWEST_MEMBERS)))
    return Fusion(
        width=width,
        reason=f"up to {width} trials train as one stacked model",
        batch=min(math.ceil(width / settings.repeats) * frames, at_once) if searcher.LEARNS else 1,
    )
