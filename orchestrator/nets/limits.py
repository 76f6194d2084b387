"""How deep and how large a network may be. docs/reference/networks.md states these."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from orchestrator.errors import BadInput, UserCodeError

MAX_DEPTH = 24
MAX_LAYERS = 10_000
MAX_VALUES_PER_EXAMPLE = 1 << 31
# Gradients, the optimiser's state and the copy that is saved take as much again, each.
_SHARE_OF_MEMORY = 4
_BYTES_WITHOUT_A_LOOK = 128 << 20

BuiltT = TypeVar("BuiltT")


class _TooLarge(BaseException):
    """Passes through the `except Exception` of a user's module."""


def require_shallow(layers: Any) -> None:
    """Before validation, which recurses."""
    level = [layers]
    for _ in range(MAX_DEPTH + 1):
        lists = [item for node in level if isinstance(node, list) for item in node]
        inner = [v for node in level if isinstance(node, dict) for v in node.values()]
        # A layer's `layers` key and its list are one level together.
        inner = [item for v in inner for item in (v if isinstance(v, list) else [v])]
        if not (level := [node for node in lists + inner if isinstance(node, list | dict)]):
            return
    raise ValueError(f"layers nest more than {MAX_DEPTH} deep, which is the limit. Flatten them.")


def within_memory(build: Callable[[], BuiltT]) -> BuiltT:
    """A network that turns out large is first measured on the meta device, which stores nothing."""
    generator = torch.get_rng_state()
    with suppress(_TooLarge), _weights_up_to(_BYTES_WITHOUT_A_LOOK):
        return build()
    allowed = _memory() // _SHARE_OF_MEMORY
    try:
        # The user's own module may not work there. It is then measured as it is built.
        with suppress(UserCodeError, RuntimeError), torch.device("meta"), _weights_up_to(allowed):
            build()
        torch.set_rng_state(generator)
        with _weights_up_to(allowed):
            return build()
    except _TooLarge:
        raise BadInput(
            f"model: its weights take more than {allowed / 2**30:.1f} GiB, a quarter of this "
            "machine's memory, which is the limit. Make its layers narrower or fewer."
        ) from None


@contextmanager
def _weights_up_to(limit: int) -> Iterator[None]:
    """A parameter is registered before it is filled, and so before it takes up memory."""
    sizes: dict[int, int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if id(parameter) not in sizes and not nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = size = parameter.numel() * parameter.element_size()
            if (total := total + size) > limit:
                raise _TooLarge

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def is_allocation_failure(error: Exception) -> bool:
    words = ("allocate memory", "overflow")
    return isinstance(error, MemoryError) or any(word in str(error).lower() for word in words)


def _memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's quota
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
