"""SGD and AdamW for stacked weights, where each member has hyperparameters of its own.

They follow `torch.optim` step for step and keep the same state, so a member's checkpoint is an
ordinary one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from orchestrator.training.engine import Tensors


def per_member(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


class StackedOptimiser(ABC):
    SLOTS: ClassVar[tuple[str, ...]]

    def __init__(self, configs: Sequence[Any], weights: Tensors, states: Sequence[Tensors]) -> None:
        self._configs, self._weights = configs, weights
        self._slots = {
            (name, slot): torch.stack(
                [
                    state.get(f"optim/{name}/{slot}", torch.zeros(stack.shape[1:]))
                    for state in states
                ]
            )
            for name, stack in weights.items()
            for slot in self.SLOTS
        }
        self._momentum, self._decay = self._setting("momentum"), self._setting("weight_decay")

    def _setting(self, name: str) -> Tensor:
        return torch.tensor([float(getattr(c, name)) for c in self._configs], dtype=torch.float64)

    @abstractmethod
    def step(self, gradients: Sequence[Tensor], rates: Tensor) -> None:
        """`rates` is float64, as PyTorch's own arithmetic on them is. Overwrites `gradients`."""

    def states(self) -> list[Tensors]:
        """Each member's."""
        rows = {f"optim/{name}/{slot}": t.unbind() for (name, slot), t in self._slots.items()}
        return [dict(zip(rows, own, strict=True)) for own in zip(*rows.values(), strict=True)]


class StackedSgd(StackedOptimiser):
    SLOTS = ("momentum_buffer",)

    def __init__(self, configs: Sequence[Any], weights: Tensors, states: Sequence[Tensors]) -> None:
        super().__init__(configs, weights, states)
        nesterov = self._setting("nesterov").bool()
        self._any_nesterov, self._any_decay = bool(nesterov.any()), bool(self._decay.any())
        self._nesterov = nesterov

    def step(self, gradients: Sequence[Tensor], rates: Tensor) -> None:
        rates, momentum, decay = torch.stack([rates, self._momentum, self._decay]).float()
        for (name, weight), gradient in zip(self._weights.items(), gradients, strict=True):
            if self._any_decay:
                gradient.addcmul_(weight, per_member(decay, weight))
            update = self._slots[name, "momentum_buffer"]
            update.mul_(per_member(momentum, weight)).add_(gradient)
            if self._any_nesterov:
                gradient.addcmul_(update, per_member(momentum, weight))
                update = torch.where(per_member(self._nesterov, weight), gradient, update)
            weight.addcmul_(update, per_member(rates, weight), value=-1)

    def states(self) -> list[Tensors]:
        pairs = zip(super().states(), self._configs, strict=True)
        return [state if config.momentum else {} for state, config in pairs]


class StackedAdamW(StackedOptimiser):
    SLOTS = ("exp_avg", "exp_avg_sq")

    def __init__(self, configs: Sequence[Any], weights: Tensors, states: Sequence[Tensors]) -> None:
        super().__init__(configs, weights, states)
        self._beta2, self._eps = self._setting("beta2"), self._setting("eps")
        # Members are stacked only while they are at the same epoch.
        self._steps = int(states[0].get(f"optim/{next(iter(weights))}/step", 0))

    def step(self, gradients: Sequence[Tensor], rates: Tensor) -> None:
        self._steps += 1
        factors = torch.stack(
            [
                1 - rates * self._decay,
                1 - self._momentum,
                self._beta2,
                1 - self._beta2,
                (1 - self._beta2**self._steps).sqrt(),
                self._eps,
                rates / (1 - self._momentum**self._steps),
            ]
        ).float()
        for (name, weight), gradient in zip(self._weights.items(), gradients, strict=True):
            kept, fresh, beta2, fresh2, correction, eps, size = (
                per_member(factor, weight) for factor in factors
            )
            mean = self._slots[name, "exp_avg"].lerp_(gradient, fresh)
            square = (
                self._slots[name, "exp_avg_sq"].mul_(beta2).addcmul_(gradient * fresh2, gradient)
            )
            scale = square.sqrt().div_(correction).add_(eps)
            weight.mul_(kept).addcdiv_(mean * size, scale, value=-1)

    def states(self) -> list[Tensors]:
        steps = {f"optim/{name}/step": torch.tensor(float(self._steps)) for name in self._weights}
        return [state | steps for state in super().states()]


STACKED_OPTIMISERS: dict[str, type[StackedOptimiser]] = {"sgd": StackedSgd, "adamw": StackedAdamW}
