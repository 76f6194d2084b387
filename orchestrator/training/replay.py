"""Runs a model on a step's batches once more, as it ran the first time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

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
