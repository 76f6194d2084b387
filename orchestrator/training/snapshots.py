"""Goes back to the state before a step, to run it once more as it ran the first time."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.training.generators import generator_states, restore_generators


class Bookmark:
    """All that a forward pass changes: the random generators, and buffers such as batch norm's."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._generators = device, generator_states(device)
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def go_back(self) -> None:
        restore_generators(self._generators, self._device)
        for module, name, buffer, values in self._buffers:
            # A module may have replaced its buffer, and not only changed it.
            setattr(module, name, buffer)
            buffer.detach().copy_(values)


@contextmanager
def undone(model: nn.Module, device: torch.device) -> Iterator[None]:
    bookmark = Bookmark(model, device)
    try:
        yield
    finally:
        bookmark.go_back()


class Snapshot:
    """All that some modules, optimisers and tensors hold at one moment, with the generators."""

    def __init__(self, roots: list[Any], device: torch.device) -> None:
        self._device, self._generators = device, generator_states(device)
        self._leaves = _leaves(roots)
        self._tensors = _changing(self._leaves)
        self._values = [tensor.detach().clone() for tensor in self._tensors]

    @staticmethod
    def bytes_for(roots: list[Any]) -> int:
        return sum(tensor.nbytes for tensor in _changing(_leaves(roots)))

    def restore(self) -> None:
        restore_generators(self._generators, self._device)
        for tensor, values in zip(self._tensors, self._values, strict=True):
            tensor.detach().copy_(values)

    def is_current(self) -> bool:
        """Whether the tensors, and the card's generator, are as they were."""
        drawn = generator_states(self._device)["cuda"], self._generators["cuda"]
        return torch.equal(*drawn) and are_equal(self._tensors, self._values)

    def change_on_host(self, later: "Snapshot") -> str | None:
        """What has happened since that a graph would not do again."""
        for name in ("torch", "numpy", "python"):
            if not _same_state(self._generators[name], later._generators[name]):
                return "it draws random numbers on the host"
        for (key, before), (_, after) in zip(self._leaves, later._leaves, strict=False):
            is_plain = type(before) is type(after) and isinstance(before, int | float | str)
            if not (before is after or (is_plain and before == after)):
                return f"it changes '{key}' in Python"
        for before, after in zip(self._values, later._values, strict=True):
            if before.is_cpu and not are_equal([before], [after]):
                return "it changes a tensor on the host"
        return None


def are_equal(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(
        torch.equal(one, other)
        or (one.shape == other.shape and bool(one.isclose(other, 0, 0, equal_nan=True).all()))
        for one, other in zip(ours, theirs, strict=True)
    )


def _same_state(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return torch.equal(one, other)
    return all(map(np.array_equal, one, other))


def _leaves(roots: list[Any]) -> list[tuple[str, Any]]:
    """Each with the name of the attribute that holds it. A container's length is one too."""
    found: list[tuple[str, Any]] = []
    seen: set[int] = set()

    def walk(name: str, value: Any) -> None:
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            value = vars(value)
        if not isinstance(value, dict | list | tuple | set | deque):
            found.append((name, value))
        elif id(value) not in seen:
            seen.add(id(value))
            found.append((name, len(value)))
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                walk(key if isinstance(key, str) else name, part)

    walk("its state", roots)
    return found


def _changing(leaves: list[tuple[str, Any]]) -> list[Tensor]:
    """Frozen weights are left out, and in evaluation all weights are."""
    trains = torch.is_grad_enabled()

    def may_change(tensor: Tensor) -> bool:
        if tensor.is_cpu:  # A counter may, and a capture would refuse to read more from the host.
            return tensor.numel() == 1
        return not isinstance(tensor, nn.Parameter) or (trains and tensor.requires_grad)

    tensors = {id(leaf): leaf for _, leaf in leaves if isinstance(leaf, Tensor)}
    return list(filter(may_change, tensors.values()))
