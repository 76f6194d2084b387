"""Finds out whether a model trains in a stack as it does alone, by trying it."""

import random
import warnings
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.training.stacking.model import StackedModel

_TOLERANCE = 1e-4


def stacking_fault(structure: nn.Module, twins: Sequence[nn.Module], inputs: Tensor) -> str | None:
    """All are the same model, each built from a seed of its own. It changes them."""
    try:
        with warnings.catch_warnings():
            # For an operation that it cannot batch, vmap would loop over the members.
            warnings.filterwarnings("error", "There is a performance drop")
            return _difference(structure, twins, inputs)
    except Exception as error:  # The model works alone, so the stack is what it objects to.
        return f"torch.func cannot batch it ({str(error).strip().partition('. ')[0][:200]})"


def _difference(structure: nn.Module, twins: Sequence[nn.Module], inputs: Tensor) -> str | None:
    seeds = range(len(twins))
    stack = StackedModel(structure, [twin.state_dict() for twin in twins], seeds)
    outputs = stack([inputs] * len(twins))
    direction = torch.randn(outputs.shape[1:])
    gradients = torch.autograd.grad((outputs * direction).sum(), [*stack.parameters.values()])
    for member, twin in enumerate(twins):
        torch.manual_seed(seeds[member])
        before = _unsaved_state(twin.train())
        output = twin(inputs.clone())
        if _unsaved_state(twin) != before:
            return "it changes or draws something that is not in its state dict"
        weights = [twin.get_parameter(name) for name in stack.parameters]
        own = torch.autograd.grad((output * direction).sum(), weights)
        if not (
            _close([outputs[member]], [output])
            and _close([gradient[member] for gradient in gradients], own)
            and _close(stack.members()[member].values(), twin.state_dict().values())
        ):
            return "it computes something else in a stack"
    return None


def _unsaved_state(model: nn.Module) -> list[Any]:
    """Changes with a counter, a cache or a random draw, which the members would have to share."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    values = [value for part in model.modules() for value in vars(part).values()]
    values += [buffer for buffer in model.buffers() if id(buffer) not in saved]
    generators = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]  # type: ignore[index]
    return [*map(_mark, values), generators]


def _mark(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return (id(value), len(value)) if isinstance(value, Sized) else repr(value)


def _close(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
    one, other = (
        torch.cat([t.detach().flatten().float() for t in side]) for side in (ours, theirs)
    )
    return bool((one - other).norm() <= _TOLERANCE * other.norm())
