"""Moves the tensors in nested data between devices."""

from typing import Any

import torch
from torch import Tensor


def moved(value: Any, device: torch.device) -> Any:
    """Detached, and copied only where the device differs."""
    if isinstance(value, dict):
        return {key: moved(part, device) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(part, device) for part in value)
    return value.detach().to(device) if isinstance(value, Tensor) else value
