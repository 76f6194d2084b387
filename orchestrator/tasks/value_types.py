"""What packing forgets about a value: the kinds of its dicts and numbers, and its devices."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DICTS: dict[str, Callable[[], Any]] = {
    kind.__name__: kind for kind in (dict, Counter, OrderedDict)
} | {
    f"defaultdict({kind.__name__})": partial(defaultdict, kind)
    for kind in (int, float, list, set, dict, Counter)
}
_ON_THE_HOST = "host"


def dict_kind(value: dict[Any, Any]) -> str | None:
    """None if it could not be made again."""
    name, factory = type(value).__name__, getattr(value, "default_factory", None)
    name += f"({getattr(factory, '__name__', '')})" if factory else ""
    return name if name in _DICTS and type(_DICTS[name]()) is type(value) else None


def types_of(value: Any, device: torch.device) -> Any:
    """Plain data. `device` is the one that trains."""
    if isinstance(value, Tensor):
        return _ON_THE_HOST if value.device.type != device.type else None
    if isinstance(value, np.generic):
        return value.dtype.name
    if isinstance(value, dict):
        return dict_kind(value), [types_of(part, device) for part in value.values()]
    return [types_of(part, device) for part in value] if type(value) in (list, tuple) else None


def with_types(value: Any, form: Any, device: torch.device) -> Any:
    """`form` is what `types_of` gave. Without one, only the tensors' device changes."""
    if isinstance(value, Tensor):
        return value if form == _ON_THE_HOST else value.to(device)
    if isinstance(value, dict):
        kind, forms = form or (None, [None] * len(value))
        made = _DICTS[kind or "dict"]()
        for (key, part), own in zip(value.items(), forms, strict=True):
            made[key] = with_types(part, own, device)
        return made
    if type(value) in (list, tuple):
        pairs = zip(value, form or [None] * len(value), strict=True)
        return type(value)(with_types(part, own, device) for part, own in pairs)
    return np.dtype(form).type(value) if form else value
