"""Moves the tensors in nested data between devices."""

import dataclasses
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor


def moved(value: Any, device: torch.device, copy: bool = False) -> Any:
    """Detached, in containers of the same types. Without `copy`, copied only if they must be."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=copy)
    if type(value) in (list, tuple):
        return type(value)(moved(part, device, copy) for part in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(moved(part, device, copy) for part in value)
    if isinstance(value, dict):
        twin = shallow_copy(value)
        for key, part in value.items():
            twin[key] = moved(part, device, copy)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = shallow_copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(record, name, moved(getattr(value, name), device, copy))
        return record
    return value
