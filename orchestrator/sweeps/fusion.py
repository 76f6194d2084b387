"""The fixed rule behind `sweep.fuse=auto`."""

import math
from collections.abc import Sequence

from pydantic import BaseModel
from torch import nn

from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.data.in_memory import ArraySplit
from orchestrator.engines.fused.optimisers import STACKED_OPTIMISERS
from orchestrator.launch.resources import Grant
from orchestrator.nets.network import Network
from orchestrator.store.sweeps import Fusion
from orchestrator.sweeps.points import identity
from orchestrator.sweeps.searchers import SEARCHERS
from orchestrator.trees import Tree
from orchestrator.trial.build import Built
from orchestrator.trial.loop import Checked

_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 32
# Stacking saves the fixed cost of each operation, so it pays only where that cost dominates:
# up to this many weights and activations in one member's step.
_MOST_VALUES_PER_STEP = 150_000

_LAYERS = {
    *("seq", "branch", "parallel", "repeat", "residual", "join", "addtable", "identity"),
    *("fc", "conv", "flatten", "reshape", "bn", "spatialbn", "dropout"),
    *("maxp", "avgp", "global_avgp", "global_maxp"),
    *("relu", "relu6", "leakyrelu", "elu", "gelu", "silu", "tanh", "sigmoid", "thres"),
    *("softmax", "logsoftmax"),
}
# The keys that the stacked engine knows. Any other must be at its default.
_KNOWN_KEYS = {
    "": {
        *OPERATIONAL_KEYS,
        *("name", "seed", "reload", "vars", "objective", "checkpoint"),
        *("data", "model", "task", "optim", "schedule", "train", "engine"),
    },
    "model": {"layers"},
    "task": {"name", "label_smoothing"},
    "optim": {"name", "lr", "momentum", "weight_decay", "nesterov", "beta2", "eps"},
    "train": {"epochs", "batch_size", "eval_batch_size", "clip_norm", "patience"},
    "checkpoint": {"keep_last"},
}
_SCHEDULES = ("constant", "step", "cosine", "linear", "one_cycle")


def frame(config: Tree) -> str:
    """Equal for trials that can share a stack."""
    own = {"seed": None, "schedule": None, "optim": config["optim"].get("name")}
    return identity(config | own)


def obstacle(candidate: Checked) -> str | None:
    """Why a trial trains alone, if it must."""
    assert isinstance(candidate, Built)
    config = candidate.config
    for section, known in _KNOWN_KEYS.items():
        values: BaseModel = getattr(config, section) if section else config
        if unknown := values.model_dump(exclude=known, exclude_defaults=True):
            return f"{section}.{next(iter(unknown))} is set".lstrip(".")
    kinds = {
        "engine": ("local",),
        "task": ("classification",),
        "optim": STACKED_OPTIMISERS,
        "schedule": _SCHEDULES,
    }
    for section, names in kinds.items():
        if getattr(config, section).name not in names:
            return f"this {section} cannot be stacked"
    if candidate.partial_reload:
        return "reload= takes only some of the weights"
    if not isinstance(candidate.dataset.train, ArraySplit):
        return "the data is not held as arrays"
    if other := next((row for row in candidate.network.rows if row.type not in _LAYERS), None):
        return f"{other.path} cannot be stacked"
    if config.optim.name == "adamw" and _has_bias_before_batch_norm(candidate.network.module):
        return "AdamW would blow up the rounding of a bias before a batch norm; set bias: false"
    if _values_per_step(candidate.network, config.train.batch_size) > _MOST_VALUES_PER_STEP:
        return "the network is too large to gain from it"
    return None


def _has_bias_before_batch_norm(model: nn.Module) -> bool:
    """Such a bias has no effect, so its gradient is nothing but rounding error."""
    biased = False
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and biased:
            return True
        if isinstance(layer, nn.Linear | nn.Conv2d):
            biased = layer.bias is not None
        elif type(layer).__module__ == nn.ReLU.__module__:  # any activation
            biased = False
    return False


def _values_per_step(network: Network, batch_size: int) -> int:
    shapes = [network.input_shape, *(row.output_shape for row in network.rows)]
    activations = sum(math.prod(shape) for shape in shapes if isinstance(shape, tuple))
    return network.parameters + batch_size * activations


def decide_fusion(candidates: Sequence[Checked], points: int, grant: Grant) -> Fusion:
    """`candidates` are the grid, or a sample of the space, of a sweep of `points` points."""
    settings = candidates[0].config.sweep
    obstacles = [obstacle(candidate) for candidate in candidates[:1024]]
    if settings.fuse == "off":
        return Fusion(reason="off: sweep.fuse=off")
    if grant.workers > 1:
        return Fusion(reason="off: each trial has several workers")
    if grant.gpus:
        return Fusion(reason="off: stacking has been measured on CPUs only")
    if settings.target is not None:
        return Fusion(reason="off: a stack would train on past sweep.target")
    if all(obstacles):
        return Fusion(reason=f"off: {obstacles[0]}")
    frames = len({frame(candidate.config.to_tree()) for candidate in candidates[:1024]})
    searcher = SEARCHERS.named(settings.search, "sweep.search")
    # A sample in which most points differ has an interval on a key that members must share.
    endless = not searcher.EXHAUSTIVE and frames > len(candidates) / 3
    alike = settings.seeds * (1 if searcher.LEARNS or endless else max(points // frames, 1))
    most = min(alike, settings.max_concurrent or math.inf, _MOST_MEMBERS)
    if most < _FEWEST_MEMBERS:
        return Fusion(reason=f"off: fewer than {_FEWEST_MEMBERS} trials could share a stack")
    # The machines decide the width, which changes no result, and never whether trials are fused.
    per_slot = min(points * settings.seeds, settings.max_concurrent or math.inf) / grant.slots
    width = math.ceil(min(most, max(per_slot, _FEWEST_MEMBERS)))
    return Fusion(width=width, reason=f"up to {width} trials train as one stacked model")
