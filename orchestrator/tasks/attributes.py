"""The attributes of the user's loss or metric, which hold what it has gathered in an epoch."""

import inspect
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.tasks.devices import moved
from orchestrator.usercode.serialising import pack

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CPU = torch.device("cpu")
# In a state, where no attribute's path can be.
_FORMS = ""
_DICTS: dict[str, Callable[[], Any]] = {
    kind.__name__: kind for kind in (dict, Counter, OrderedDict)
} | {
    f"defaultdict({kind.__name__})": partial(defaultdict, kind)
    for kind in (int, float, list, set, dict, Counter)
}
_ON_THE_HOST = "host"


class Attributes:
    """Those that cannot be saved must stay as the constructor left them."""

    def __init__(self, instance: Any, key: str, device: torch.device) -> None:
        self._instance, self._key, self._device = instance, key, device
        found = dict(_walk(instance))
        # These are filled again in place, so they may be of any kind.
        self._dicts = {path: type(v) for path, v in found.items() if isinstance(v, dict)}
        self._fixed = {
            path: _digest(value) for path, value in found.items() if not self._saves(path, value)
        }

    def state(self) -> dict[str, Any]:
        """On the CPU."""
        state, forms = {}, {}
        for path, value in _walk(self._instance):
            if self._saves(path, value):
                state[path] = moved(dict(value) if isinstance(value, dict) else value, _CPU)
                forms[path] = _types_of(value, self._device)
            elif not inspect.isroutine(value) and self._fixed.get(path) != _digest(value):
                raise BadInput(
                    f"checkpoint.every_minutes: {self._key} keeps a {type(value).__name__} in "
                    f"'{path}', which cannot be saved inside an epoch. Use tensors, arrays, "
                    "numbers, text, lists and dicts."
                )
        return state | {_FORMS: {"device": self._device.type, "of": forms}}

    def restore(self, state: dict[str, Any]) -> None:
        forms = state.get(_FORMS, {"device": None, "of": {}})
        for path in (path for path in state if path != _FORMS):
            *parents, name = path.split(".")
            owner = reduce(getattr, parents, self._instance)
            held, device = getattr(owner, name, None), self._device
            # A run on a CPU cannot tell which tensors the code would keep off a GPU.
            if isinstance(held, Tensor) and forms["device"] != device.type:
                device = held.device
            value = _with_types(state[path], form := forms["of"].get(path), device)
            kind = form[0] if form and isinstance(value, dict) else None
            if (
                isinstance(held, dict)
                and isinstance(value, dict)
                and kind in (None, _dict_kind(held))
            ):
                held.clear()
                for key, part in value.items():
                    held[key] = part
            else:
                setattr(owner, name, value)

    def _saves(self, path: str, value: Any) -> bool:
        refilled = self._dicts.get(path) is type(value)
        return _is_plain(dict(value) if refilled else value)


def _walk(instance: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    is_module = isinstance(instance, nn.Module)
    named = {
        name: getattr(instance, name)
        for kind in type(instance).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and hasattr(instance, name)
    }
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
        return bool(_dict_kind(value)) and all(map(_is_plain, (*value, *value.values())))
    if isinstance(value, list | tuple | set):
        return type(value) in (list, tuple, set) and all(map(_is_plain, value))
    subclassed = isinstance(value, str | int) and type(value) not in (str, int, bool)
    if subclassed or isinstance(value, Mapping) or hasattr(value, "state_dict"):
        return False
    try:
        pack(value)
    except (OrchestratorError, TypeError, ValueError):  # PyTorch lacks some of NumPy's types.
        return False
    return True


def _digest(value: Any) -> bytes | str:
    try:
        return pickle.dumps(value)
    # As for a lambda, a lock or a process-bound object. Its text then stands for its value.
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError):
        return repr(value)


def _dict_kind(value: dict[Any, Any]) -> str | None:
    """None if it could not be made again."""
    name, factory = type(value).__name__, getattr(value, "default_factory", None)
    name += f"({getattr(factory, '__name__', '')})" if factory else ""
    return name if name in _DICTS and type(_DICTS[name]()) is type(value) else None


def _types_of(value: Any, device: torch.device) -> Any:
    """What `pack` forgets: the kinds of dicts and numbers, and what was kept off `device`."""
    if isinstance(value, Tensor):
        return _ON_THE_HOST if value.device.type != device.type else None
    if isinstance(value, np.generic):
        return value.dtype.name
    if isinstance(value, dict):
        return _dict_kind(value), [_types_of(part, device) for part in value.values()]
    return [_types_of(part, device) for part in value] if type(value) in (list, tuple) else None


def _with_types(value: Any, form: Any, device: torch.device) -> Any:
    """`form` is what `types_of` gave. Without one, only the tensors' device changes."""
    if isinstance(value, Tensor):
        return value if form == _ON_THE_HOST else value.to(device)
    if isinstance(value, dict):
        kind, forms = form or (None, [None] * len(value))
        made = _DICTS[kind or "dict"]()
        for (key, part), own in zip(value.items(), forms, strict=True):
            made[key] = _with_types(part, own, device)
        return made
    if type(value) in (list, tuple):
        pairs = zip(value, form or [None] * len(value), strict=True)
        return type(value)(_with_types(part, own, device) for part, own in pairs)
    return np.dtype(form).type(value) if form else value
