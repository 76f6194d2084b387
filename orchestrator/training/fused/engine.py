"""Trains trials that differ only in their optimiser's values or their seed as one model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch
from orchestrator.data.shards import Shard
from orchestrator.optim.optimisers import OptimConfig
from orchestrator.optim.schedules import Schedule
from orchestrator.seeds import derive_seed
from orchestrator.tasks.classification import Classification, scorer
from orchestrator.training.engine import Metrics, Setup, Step, Tensors
from orchestrator.training.fused.model import StackedModel
from orchestrator.training.fused.optimisers import STACKED_OPTIMISERS, per_member
from orchestrator.training.hardware import full_precision

# The members' meters see the outputs of several steps at once, up to this many values.
_PENDING_OUTPUTS = 1 << 22


@dataclass
class Member:
    seed: int
    optim: OptimConfig
    schedule: Schedule
    weights: Tensors
    training_state: Tensors


def train_stacked_epoch(
    setup: Setup, members: Sequence[Member], epoch: int
) -> Generator[Step, None, list[Metrics]]:
    """Updates the members, in fp32. `setup` gives all that they share.

    No operation mixes members, so one whose loss is not finite harms only itself.
    """
    if len(members) == 1:
        # A stack of one takes other kernels, and would round unlike the same member among others.
        both = yield from train_stacked_epoch(setup, [members[0], replace(members[0])], epoch)
        return both[:1]
    split, batch_size, device = setup.dataset.train, setup.train.batch_size, setup.device
    steps = split.steps(batch_size)
    yield Step(0, steps)
    model = StackedModel(
        scorer(setup.model) if isinstance(setup.task, Classification) else setup.model,
        [member.weights for member in members],
        [derive_seed(member.seed, "dropout", epoch) for member in members],
        device,
    )
    optimiser = STACKED_OPTIMISERS[setup.optim.name](
        [member.optim for member in members],
        {name: stack.detach() for name, stack in model.parameters.items()},
        [member.training_state for member in members],
    )
    streams = {
        seed: split.train_batches(
            batch_size, derive_seed(seed, "batches", epoch), device, Shard(epoch=epoch)
        )
        for seed in {member.seed for member in members}
    }
    meters = _Meters(setup, len(members))
    for done in range(steps):
        by_seed = {seed: next(stream) for seed, stream in streams.items()}
        inputs, targets = zip(*(by_seed[member.seed] for member in members), strict=True)
        with full_precision():
            losses = meters.step(model(inputs), _joined(torch.stack, targets))
            gradients = torch.autograd.grad(losses.sum(), list(model.parameters.values()))
        if setup.train.clip_norm:
            _clip(gradients, setup.train.clip_norm)
        step = (epoch - 1) * steps + done
        rates = [m.optim.lr * m.schedule.factor(step, steps, setup.train.epochs) for m in members]
        optimiser.step(gradients, torch.tensor(rates, dtype=torch.float64))
        yield Step(done + 1, steps)
    for member, weights, state in zip(members, model.members(), optimiser.states(), strict=True):
        member.weights, member.training_state = weights, state
    return [
        {f"train_{name}": value for name, value in result.items()} | {"lr": rate}
        for result, rate in zip(meters.results(), rates, strict=True)
    ]


class _Meters:
    """The task's own loss and metrics, for outputs that the stack has already computed."""

    def __init__(self, setup: Setup, members: int) -> None:
        self._task, self._given = setup.task, nn.Identity()
        # A task finds the device by the model's weights.
        self._given.anchor = nn.Parameter(torch.empty(0, device=setup.device))
        self._meters = [self._task.start(self._given, True) for _ in range(members)]
        self._losses = torch.vmap(self._loss)
        self._pending: list[tuple[Tensor, Any]] = []

    def step(self, outputs: Tensor, targets: Any) -> Tensor:
        """Each member's mean loss."""
        if len(self._pending) * outputs.numel() > _PENDING_OUTPUTS:
            self._count()
        self._pending.append((outputs.detach(), targets))
        losses: Tensor = self._losses(outputs, targets)
        return losses

    def results(self) -> list[Metrics]:
        self._count()
        return [meter.result() for meter in self._meters]

    def _loss(self, outputs: Tensor, targets: Any) -> Tensor:
        return self._task.start(self._given, True).step(Batch(outputs, targets))

    def _count(self) -> None:
        parts, self._pending = zip(*self._pending, strict=True), []
        outputs, targets = (_joined(lambda some: torch.cat(some, 1), part) for part in parts)
        for member, meter in enumerate(self._meters):
            own = [t[member] for t in targets] if isinstance(targets, list) else targets[member]
            meter.step(Batch(outputs[member], own))


def _joined(join: Any, parts: Sequence[Any]) -> Any:
    """A regression's targets are a list of tensors."""
    return list(map(join, zip(*parts, strict=True))) if isinstance(parts[0], list) else join(parts)


def _clip(gradients: Sequence[Tensor], limit: float) -> None:
    each = [gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients]
    scale = (limit / (torch.stack(each).norm(dim=0) + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(per_member(scale, gradient))
