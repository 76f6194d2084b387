"""The `optim` section, and an optimiser's state as plain tensors."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import PlainValidator, SerializeAsAny
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.schema import Config, Fraction, Kinds, NonNegative, Positive


class OptimConfig(Config):
    name: str
    lr: NonNegative
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0

    @abstractmethod
    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer: ...


OPTIMISERS: Kinds[OptimConfig] = Kinds("optimiser", "name", __package__)
AnyOptim = Annotated[SerializeAsAny[OptimConfig], PlainValidator(OPTIMISERS.validate)]


@OPTIMISERS.register("sgd")
class Sgd(OptimConfig):
    nesterov: bool = False

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        return torch.optim.SGD(
            parameters,
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self.nesterov and self.momentum > 0,
            fused=device.type == "cuda" or None,
        )


@OPTIMISERS.register("adamw")
class AdamW(OptimConfig):
    """`momentum` is Adam's first beta."""

    beta2: Fraction = 0.999
    eps: Positive = 1e-8

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        return torch.optim.AdamW(
            parameters,
            self.lr,
            (self.momentum, self.beta2),
            self.eps,
            self.weight_decay,
            fused=device.type == "cuda" or None,
        )


def optimiser_state(optimiser: Optimizer, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the hyperparameters, which always come from the config."""
    return {
        f"optim/{name}/{slot}": value
        for name, parameter in parameters.items()
        for slot, value in optimiser.state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }


def load_optimiser_state(
    optimiser: Optimizer, parameters: dict[str, Tensor], state: dict[str, Tensor]
) -> None:
    for key, saved in state.items():
        if key.startswith("optim/"):
            name, slot = key.removeprefix("optim/").rsplit("/", 1)
            parameter = parameters[name]
            # Rounding depends on the memory layout, so the state takes its parameter's again.
            like = parameter if saved.shape == parameter.shape else saved
            restored = torch.empty_like(like, dtype=saved.dtype, device=parameter.device)
            optimiser.state[parameter][slot] = restored.copy_(saved)
