"""The dense weights, as one vector, with their optimiser."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.cards import hide_cards
from orchestrator.clicks.paramserver.clock import Clock, EpochPlan
from orchestrator.clicks.sparse_table import Floats
from orchestrator.optim.optimisers import OptimConfig
from orchestrator.training.engine import Tensors
from orchestrator.training.hardware import claim


class Snapshot(NamedTuple):
    weights: Floats
    version: int
    floor: float


def trainable(model: nn.Module) -> Tensors:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def as_one_vector(parameters: Tensors) -> tuple[Floats, Floats]:
    """Makes the parameters views of one vector, and their gradients views of another."""
    weights = torch.cat([parameter.detach().flatten() for parameter in parameters.values()])
    gradients, start = torch.zeros_like(weights), 0
    for parameter in parameters.values():
        part = slice(start, start := start + parameter.numel())
        parameter.data = weights[part].view(parameter.shape)
        parameter.grad = gradients[part].view(parameter.shape)
    return weights.numpy(), gradients.numpy()


class DenseServer:
    def __init__(self, parameters: Tensors, optim: OptimConfig, state: Tensors) -> None:
        hide_cards()
        device = claim(threads=1, gpu=False)
        self._parameters: dict[str, Tensor] = {
            name: nn.Parameter(weight) for name, weight in parameters.items()
        }
        self._weights, self._gradients = as_one_vector(self._parameters)
        self._optim, self._optimiser = optim, optim.build(self._parameters.values(), device)
        optim.restore(self._optimiser, self._parameters, state)

    async def begin_epoch(self, plan: EpochPlan) -> None:
        self._clock = Clock(plan)

    async def pull(self, step: int) -> Snapshot:
        await self._clock.pull(step)
        return self._snapshot()

    async def pull_at(self, version: int) -> Snapshot:
        """Answers once there is this version, or the epoch's last."""
        await self._clock.reach(version)
        return self._snapshot()

    async def push(self, rank: int, step: int, gradients: Floats, rate: float) -> None:
        async with self._clock.push(rank, step):
            self._gradients[:] = gradients
            for group in self._optimiser.param_groups:
                group["lr"] = rate
            self._optimiser.step()

    async def version(self) -> int:
        return self._clock.version

    async def export(self) -> tuple[Tensors, Tensors]:
        """The weights, and the optimiser's state."""
        weights = {name: weight.detach().clone() for name, weight in self._parameters.items()}
        return weights, self._optim.state_of(self._optimiser, self._parameters)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._weights.copy(), self._clock.version, self._clock.floor)
