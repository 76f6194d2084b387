"""Copies a GPU's state to the host without waiting, so that a thread can write it from there."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from orchestrator.cuda import mark, pinned
from orchestrator.training.engine import Tensors

_ALIGNMENT = 16
# Pinned memory cannot be swapped out, and each trial on a card has its own.
_MOST_BYTES = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 32, 2 << 30)


class Staging:
    """It keeps its memory, since a thread that freed pinned memory would disturb a capture."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, torch.empty(0, dtype=torch.uint8)

    def __call__(self, states: list[Tensors]) -> tuple[list[Tensors], Callable[[], None]] | None:
        """On the current stream, and so ahead of any later step. None if they are too large."""
        tensors = [value for state in states for value in state.values()]
        if not all(isinstance(t, Tensor) and t.layout == torch.strided for t in tensors):
            return None  # Writing them will name the fault.
        *starts, size = accumulate((t.nbytes + -t.nbytes % _ALIGNMENT for t in tensors), initial=0)
        if size > _MOST_BYTES:
            return None
        if size > len(self._memory):
            self._memory = pinned(size, self._device)
        copies = map(self._copy, tensors, starts)
        staged = [{name: next(copies) for name in state} for state in states]
        return staged, mark(self._device).synchronize

    def _copy(self, tensor: Tensor, start: int) -> Tensor:
        place = self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        return place.copy_(tensor.detach(), non_blocking=True)
