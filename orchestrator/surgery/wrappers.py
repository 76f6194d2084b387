"""Takes off DataParallel, DistributedDataParallel and torch.compile."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def unwrap(model: nn.Module) -> nn.Module:
    """A copy without wrappers, at any depth."""
    copies: dict[int, Any] = {}
    # Innermost first. Told that a wrapper's copy exists already, deepcopy puts that in its place.
    for module in reversed(list(model.modules())):
        parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        inner = dict(module.named_children()).get("module" if parallel else "_orig_mod")
        if inner is not None:
            copies[id(module)] = copy.deepcopy(inner, copies)
    return copy.deepcopy(model, copies)


def unwrap_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops `_orig_mod` from names, and `module` wherever it is its parent's only entry."""
    paths = [tuple(part for part in name.split(".") if part != "_orig_mod") for name in state]
    entries: dict[tuple[str, ...], set[str]] = {}
    for path in paths:
        for depth, part in enumerate(path):
            entries.setdefault(path[:depth], set()).add(part)

    def unwrapped(path: tuple[str, ...]) -> str:
        kept = [part for depth, part in enumerate(path[:-1]) if entries[path[:depth]] != {"module"}]
        return ".".join([*kept, *path[-1:]])

    return dict(zip(map(unwrapped, paths), state.values(), strict=True))
