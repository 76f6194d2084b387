"""Recurrent state that outlives a forward pass. It belongs to the caller, not to the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from torch import Tensor, nn

Memory: TypeAlias = dict[nn.Module, list[Tensor]]

_current: ContextVar[Memory | None] = ContextVar("memory", default=None)


@contextmanager
def carrying(memory: Memory | None) -> Iterator[None]:
    """In the block, each recurrent layer goes on from the state that it last left in `memory`."""
    token = _current.set(memory)
    try:
        yield
    finally:
        _current.reset(token)


def recall(layer: nn.Module) -> list[Tensor] | None:
    return (_current.get() or {}).get(layer)


def remember(layer: nn.Module, states: Sequence[Tensor]) -> None:
    """Gradients stop here, which is what truncates backpropagation.

    The states take the layout that they have after a checkpoint, since rounding depends on it.
    """
    if (memory := _current.get()) is not None:
        memory[layer] = [state.detach().contiguous() for state in states]
