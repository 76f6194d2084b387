"""`optim=muon`: momentum whose update of each hidden matrix is orthogonalised.

The method is by Keller Jordan.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.errors import BadInput
from orchestrator.optim.optimisers import OPTIMISERS, OptimConfig
from orchestrator.optim.selection import Patterns, matches
from orchestrator.schema import Count, Fraction, NonNegative

# Of a polynomial that takes every singular value close to 1 in few iterations.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


@OPTIMISERS.register("muon")
class MuonConfig(OptimConfig):
    # Biases, norms, the last matrix and the weights in `plain` train by Nesterov's SGD.
    sgd_lr: NonNegative = 0.05
    sgd_momentum: Fraction = 0.85
    plain: Patterns = []
    iterations: Count = 3
    # Before each step, scales a matrix so that its rows have a mean square length of 1.
    rescale: bool = False

    def grouped(self, parameters: dict[str, Tensor]) -> list[dict[str, Any]]:
        matrices = [name for name, weight in parameters.items() if weight.dim() > 1]
        hidden = {name: parameters[name] for name in matrices[:-1] if not matches(name, self.plain)}
        others = {name: weight for name, weight in parameters.items() if name not in hidden}
        sgd = self.model_copy(update={"lr": self.sgd_lr})
        return [group | {"orthogonal": True} for group in super().grouped(hidden)] + [
            group | {"momentum": self.sgd_momentum} for group in OptimConfig.grouped(sgd, others)
        ]

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        groups = list(parameters)
        if not all(isinstance(group, dict) for group in groups):
            raise BadInput("optim: this engine does not support muon. Use engine=local.")
        return Muon(groups, self)


class Muon(Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: MuonConfig) -> None:
        shared = config.model_dump(include={"momentum", "weight_decay", "iterations", "rescale"})
        super().__init__(groups, shared | {"orthogonal": False, "capturable": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            lr, decay = group["lr"], group["weight_decay"]
            gradients = [weight.grad for weight in weights]
            if decay and not group["orthogonal"]:
                torch._foreach_add_(gradients, weights, alpha=decay)
            updates = self._with_momentum(weights, gradients, group["momentum"])
            if group["orthogonal"]:
                updates = [orthogonalised(update, group["iterations"]) for update in updates]
                if group["rescale"]:
                    for weight in weights:
                        weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
                if decay:
                    torch._foreach_mul_(weights, 1 - lr * decay)
            if isinstance(lr, Tensor):  # As `alpha`, it would be read by the host.
                torch._foreach_sub_(weights, torch._foreach_mul(updates, lr))
            else:
                torch._foreach_add_(weights, updates, alpha=-lr)

    def _with_momentum(
        self, weights: list[Tensor], gradients: list[Tensor], momentum: float
    ) -> list[Tensor]:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, gradients)
        return list(torch._foreach_add(gradients, buffers, alpha=momentum))


def orthogonalised(update: Tensor, iterations: int) -> Tensor:
    """By Newton-Schulz iteration, with a row for each output."""
    tall = len(update) ** 2 > update.numel()
    x = update.flatten(1).T if tall else update.flatten(1)
    x = (x / x.norm().clamp(min=1e-12)).to(torch.bfloat16 if update.is_cuda else update.dtype)
    for _ in range(iterations):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR
        )
    return torch.empty_like(update).copy_((x.T if tall else x).reshape(update.shape))
