"""The attributes of the user's loss or metric, which hold what it has gathered in an epoch."""

import inspect
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.owncode.packing import pack
from orchestrator.training.moving import moved

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Attributes:
    """Those that cannot be saved must stay as the constructor left them."""

    def __init__(self, instance: Any, key: str) -> None:
        self._instance, self._key = instance, key
        self._fixed = {
            path: _digest(value) for path, value in _walk(instance) if not _is_plain(value)
        }

    def state(self) -> dict[str, Any]:
        state = {}
        for path, value in _walk(self._instance):
            if _is_plain(value):
                state[path] = value
            elif not inspect.isroutine(value) and self._fixed.get(path) != _digest(value):
                raise BadInput(
                    f"checkpoint.every_minutes: {self._key} keeps a {type(value).__name__} in "
                    f"'{path}', which cannot be saved inside an epoch. Use tensors, arrays, "
                    "numbers, text, lists and dicts."
                )
        return state

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        for path, value in state.items():
            *parents, name = path.split(".")
            owner = self._instance
            for parent in parents:
                owner = getattr(owner, parent)
            held = getattr(owner, name, None)
            if isinstance(held, dict) and isinstance(value, dict):
                # In place, so that a Counter or a defaultdict stays one.
                held.clear()
                for key, part in value.items():
                    held[key] = moved(part, device)
            else:
                setattr(owner, name, moved(value, device))


def _walk(instance: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    is_module = isinstance(instance, nn.Module)
    slots = getattr(instance, "__slots__", ())
    named = {name: getattr(instance, name, None) for name in slots if not name.startswith("__")}
    for name, value in (named | getattr(instance, "__dict__", {})).items():
        if isinstance(value, nn.Module):
            yield from _walk(value, f"{prefix}{name}.")
        elif not (is_module and name in _OF_EVERY_MODULE):
            yield prefix + name, value
    if is_module:
        yield from instance.named_buffers(prefix.removesuffix("."), recurse=False)
        for name, child in instance.named_children():
            yield from _walk(child, f"{prefix}{name}.")


def _is_plain(value: Any) -> bool:
    """Whether it comes back from a checkpoint as what it was."""
    if isinstance(value, dict):
        return all(map(_is_plain, (*value, *value.values())))
    if isinstance(value, list | tuple | set):
        return type(value) in (list, tuple, set) and all(map(_is_plain, value))
    if hasattr(value, "state_dict") or (isinstance(value, str) and type(value) is not str):
        return False
    try:
        pack(value)
    except (OrchestratorError, TypeError, ValueError):
        return False
    return True


def _digest(value: Any) -> bytes | str:
    try:
        return pickle.dumps(value)
    except Exception:  # An object may refuse with any error.
        return repr(value)
