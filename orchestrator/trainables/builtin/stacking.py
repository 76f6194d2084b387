"""Which trials can train in a stack, and gain from it."""

import math
from weakref import WeakKeyDictionary

import torch
from pydantic import BaseModel
from torch import nn

from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.data.in_memory import ArraySplit
from orchestrator.nets.fitted import FittedLayer
from orchestrator.trainables.builtin.build import CheckedNetwork, build_network
from orchestrator.training.stacking.optimisers import STACKED_OPTIMISERS
from orchestrator.training.stacking.probe import stacking_fault
from orchestrator.training.trainer import channels_last
from orchestrator.usercode.importing import in_code_directory

# Stacking saves the fixed cost of each operation, so it pays only where that cost dominates:
# up to this many weights and activations in one member's step.
_MOST_VALUES = 150_000

# Any other layer, and the user's own module, is first tried in a stack.
_TESTED_LAYERS = {
    *("seq", "branch", "parallel", "repeat", "residual", "join", "addtable", "identity"),
    *("fc", "binned_fc", "conv", "flatten", "reshape", "bn", "spatialbn", "dropout"),
    *("maxp", "avgp", "global_avgp", "global_maxp"),
    *("relu", "relu6", "leakyrelu", "elu", "gelu", "silu", "tanh", "sigmoid", "thres"),
    *("softmax", "logsoftmax"),
}
# The keys that the stacked trainer knows. Any other must be at its default.
_KNOWN_KEYS = {
    "": {
        *OPERATIONAL_KEYS,
        *("name", "seed", "reload", "vars", "objective", "checkpoint"),
        *("data", "model", "task", "optim", "schedule", "train", "engine"),
    },
    "task": {"name", "label_smoothing", "class_weights"},
    "optim": {"name", "lr", "momentum", "weight_decay", "nesterov", "beta2", "eps"},
    "train": {
        *("epochs", "batch_size", "eval_batch_size", "clip_norm", "patience", "precision"),
        *("graph", "deterministic"),
    },
    "checkpoint": {"keep_last", "every"},
}
_SCHEDULES = ("constant", "step", "cosine", "one_cycle", "linear")
_tried: WeakKeyDictionary[nn.Module, tuple[int, str | None]] = WeakKeyDictionary()


def obstacle(candidate: CheckedNetwork) -> str | None:
    """Why a trial trains alone, if it must."""
    config = candidate.config
    for section, known in _KNOWN_KEYS.items():
        values: BaseModel = getattr(config, section) if section else config
        if unknown := values.model_dump(exclude=known, exclude_defaults=True):
            return f"{section}.{next(iter(unknown))} is set".lstrip(".")
    kinds = {
        "engine": ("local",),
        "task": ("classification", "regression", "auto"),
        "optim": STACKED_OPTIMISERS,
        "schedule": _SCHEDULES,
    }
    for section, names in kinds.items():
        if getattr(config, section).name not in names:
            return f"this {section} cannot be stacked"
    if config.train.precision not in ("auto", "fp32"):
        return "a stack trains in fp32, and train.precision asks for another"
    if candidate.partial_reload:
        return "reload= takes only some of the weights"
    if not isinstance(candidate.dataset.train, ArraySplit):
        return "the data is not held as arrays"
    if config.optim.name == "adamw" and _has_bias_before_batch_norm(candidate.network.module):
        return "AdamW would blow up the rounding of a bias before a batch norm; set bias: false"
    network = candidate.network
    shapes = [network.input_shape, *(row.output_shape for row in network.rows)]
    activations, fault = sum(math.prod(s) for s in shapes if isinstance(s, tuple)), None
    room = (_MOST_VALUES - network.parameters) / config.train.batch_size
    if activations <= room and any(row.type not in _TESTED_LAYERS for row in network.rows):
        if network.module not in _tried:
            _tried[network.module] = _try_stacking(candidate)
        activations, fault = _tried[network.module]
    return fault or ("the network is too large to gain from it" if activations > room else None)


def _try_stacking(candidate: CheckedNetwork) -> tuple[int, str | None]:
    """The activations for each example, and why the model cannot be stacked if it cannot."""
    config, dataset, sizes = candidate.config, candidate.dataset, []

    def count(module: nn.Module, inputs: object, output: object) -> None:
        sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    with in_code_directory():
        reseeded = (config.model_copy(update={"seed": config.seed + n}) for n in range(3))
        structure, *twins = (channels_last(build_network(c, dataset.info).module) for c in reseeded)
        for part in twins[0].modules():
            part.register_forward_hook(count)
        batch = next(dataset.train.train_batches(config.train.batch_size, 0, torch.device("cpu")))
        fault = stacking_fault(structure, twins, batch.inputs)
    return sum(sizes) // batch.size, fault and f"the model cannot be stacked: {fault}"


def _has_bias_before_batch_norm(model: nn.Module) -> bool:
    """Such a bias has no effect, so its gradient is nothing but rounding error."""
    biased = False
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and biased:
            return True
        if isinstance(layer, nn.Linear | nn.Conv2d | FittedLayer):
            biased = getattr(layer, "bias", None) is not None
        elif type(layer).__module__ == nn.ReLU.__module__:  # any activation
            biased = False
    return False
