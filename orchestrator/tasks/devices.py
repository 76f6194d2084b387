"""Reaches the tensors in nested data, to move them between devices or to join them."""

import dataclasses
from collections.abc import Callable
from copy import copy as shallow_copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def mapped(function: Callable[..., Any], value: Any, *alike: Any) -> Any:
    """`function` of each leaf, and of its twins in `alike`, in containers of the same types."""
    if isinstance(value, Tensor):
        return function(value, *alike)
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = (mapped(function, *twins) for twins in zip(value, *alike, strict=True))
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, dict):
        twin = shallow_copy(value)
        for key, part in value.items():
            twin[key] = mapped(function, part, *(other[key] for other in alike))
        return twin
    if names := _fields(value):
        record = shallow_copy(value)
        for name in names:
            twins = (getattr(holder, name) for holder in (value, *alike))
            object.__setattr__(record, name, mapped(function, *twins))
        return record
    return function(value, *alike)


def _fields(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    is_record = isinstance(value, SimpleNamespace) or hasattr(value, "logits")
    return list(getattr(value, "__dict__", ())) if is_record else []


def moved(value: Any, device: torch.device, copy: bool = False) -> Any:
    """Detached. Without `copy`, copied only if they must be."""
    return mapped(lambda v: v.detach().to(device, copy=copy) if isinstance(v, Tensor) else v, value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    mapped(found.append, value)
    return [leaf for leaf in found if isinstance(leaf, Tensor)]
