"""The `optim` section, and an optimiser's state as plain tensors."""

from abc import abstractmethod
from collections.abc import Iterable
from itertools import compress
from typing import Annotated, Any, Self

import torch
from pydantic import PlainValidator, SerializeAsAny, model_validator
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.cuda import is_cuda
from orchestrator.optim import eager
from orchestrator.optim.selection import Patterns, any_matches, names_by_tensor
from orchestrator.schema import Config, ConfigRegistry, Fraction, NonNegative, Positive


class Group(Config):
    """Settings for the weights that `match`. The first group that gives a setting decides it."""

    match: Patterns
    lr: NonNegative | None = None
    # A multiple of optim.lr, which follows a sweep over it.
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None

    @model_validator(mode="after")
    def _one_rate(self) -> Self:
        if self.lr is not None and self.lr_scale is not None:
            raise ValueError("give lr or lr_scale, not both.")
        return self

    def settings(self, base_lr: float) -> dict[str, float]:
        lr = self.lr if self.lr_scale is None else base_lr * self.lr_scale
        given = {"lr": lr, "weight_decay": self.weight_decay}
        return {key: value for key, value in given.items() if value is not None}


class OptimConfig(Config):
    name: str
    lr: NonNegative
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    groups: list[Group] = []

    @abstractmethod
    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer: ...

    def check(self) -> None:
        """Refuses, before anything starts, what `build` would."""

    def needs_closure(self) -> bool:
        """Whether a step computes the loss and its gradient again, as LBFGS does."""
        return False

    def grouped(self, parameters: dict[str, Tensor]) -> list[dict[str, Any]]:
        """PyTorch's parameter groups, each with its `lr`. A tied weight may have several names."""
        groups: dict[tuple[bool, ...], dict[str, Any]] = {}
        for parameter, names in names_by_tensor(parameters.items()).items():
            membership = tuple(any_matches(names, group.match) for group in self.groups)
            if membership not in groups:
                groups[membership] = {"params": [], "lr": self.lr}
                for group in reversed(list(compress(self.groups, membership))):
                    groups[membership] |= group.settings(self.lr)
            groups[membership]["params"].append(parameter)
        return list(groups.values())

    def state_of(self, optimiser: Optimizer, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without the hyperparameters, which always come from the config."""
        return {
            f"optim/{name}/{slot}": value
            for name, parameter in parameters.items()
            for slot, value in optimiser.state.get(parameter, {}).items()
            if isinstance(value, Tensor)
        }

    def restore(
        self, optimiser: Optimizer, parameters: dict[str, Tensor], state: dict[str, Tensor]
    ) -> None:
        for key, saved in state.items():
            name, _, slot = key.removeprefix("optim/").rpartition("/")
            # Population-based training may pass on the state of a weight that is frozen here.
            if key.startswith("optim/") and name in parameters:
                optimiser.state[parameters[name]][slot] = laid_out_like(parameters[name], saved)


def laid_out_like(parameter: Tensor, saved: Tensor) -> Tensor:
    """Rounding depends on the memory layout, so saved state takes its parameter's again."""
    like = parameter if saved.shape == parameter.shape else saved
    return torch.empty_like(like, dtype=saved.dtype, device=parameter.device).copy_(saved)


OPTIMISERS: ConfigRegistry[OptimConfig] = ConfigRegistry("optimiser", "name", __package__)
AnyOptim = Annotated[SerializeAsAny[OptimConfig], PlainValidator(OPTIMISERS.validate)]


@OPTIMISERS.register("sgd")
class Sgd(OptimConfig):
    nesterov: bool = False

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        fused = is_cuda(device)
        optimiser = eager.SGD(
            parameters,
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self.nesterov and self.momentum > 0,
            fused=fused or None,
        )
        # The fused step makes its buffers only in its first call, and leaves them uninitialised
        # if that one overflows.
        for group in optimiser.param_groups if fused and self.momentum else ():
            for parameter in group["params"]:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if fused or self.momentum or self.weight_decay:
            optimiser.register_step_pre_hook(_make_gradients_dense)
        return optimiser


def _make_gradients_dense(optimiser: Optimizer, *unused: Any) -> None:
    """A fused step cannot take `nn.Embedding(sparse=True)`'s, nor a checkpoint their momentum."""
    for group in optimiser.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()


@OPTIMISERS.register("adamw")
class AdamW(OptimConfig):
    """`momentum` is Adam's first beta."""

    beta2: Fraction = 0.999
    eps: Positive = 1e-8

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        return eager.AdamW(
            parameters,
            self.lr,
            (self.momentum, self.beta2),
            self.eps,
            self.weight_decay,
            fused=is_cuda(device) or None,
            capturable=is_cuda(device),
        )
