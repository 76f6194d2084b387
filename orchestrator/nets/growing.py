"""Modules whose state has no fixed size, and which train that state themselves."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.nets.network import Network


class GrowingModule(nn.Module):
    @abstractmethod
    def require_fit(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Refuses saved state that differs in more than how far it has grown."""

    @abstractmethod
    def example_input(self, network: Network, count: int, generator: torch.Generator) -> Any:
        """A made-up batch for the network that it is part of, which reaches the state it has."""


def growing(model: nn.Module) -> dict[str, GrowingModule]:
    """By their prefixes in the state dict."""
    parts = model.named_modules()
    return {f"{name}.": part for name, part in parts if isinstance(part, GrowingModule)}
