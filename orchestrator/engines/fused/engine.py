"""Trains classifiers that differ only in their optimiser's values or their seed as one model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.engines.engine import Metrics, Setup, Step, Tensors
from orchestrator.engines.fused.model import StackedModel
from orchestrator.engines.fused.optimisers import STACKED_OPTIMISERS, per_member
from orchestrator.optim.optimisers import OptimConfig
from orchestrator.optim.schedules import Schedule
from orchestrator.seeds import derive_seed
from orchestrator.tasks.classification import Classification, class_counts, macro_f1, top_misses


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
    """Updates the members. `setup` gives all that they share.

    No operation mixes members, so one whose loss is not finite harms only itself.
    """
    if len(members) == 1:
        # A stack of one takes other kernels, and would round unlike the same member among others.
        both = yield from train_stacked_epoch(setup, [members[0], replace(members[0])], epoch)
        return both[:1]
    split, batch_size = setup.dataset.train, setup.train.batch_size
    steps = split.steps(batch_size)
    yield Step(0, steps)
    model = StackedModel(setup.model, [member.weights for member in members])
    optimiser = STACKED_OPTIMISERS[setup.optim.name](
        [member.optim for member in members],
        {name: stack.detach() for name, stack in model.parameters.items()},
        [member.training_state for member in members],
    )
    generators = [
        torch.Generator().manual_seed(derive_seed(member.seed, "dropout", epoch))
        for member in members
    ]
    streams = {
        seed: split.train_batches(batch_size, derive_seed(seed, "batches", epoch), setup.device)
        for seed in {member.seed for member in members}
    }
    smoothing = cast(Classification, setup.task).label_smoothing
    totals = torch.zeros(len(members), 3, dtype=torch.float64)
    counts = torch.zeros((), dtype=torch.long)
    for done in range(steps):
        batches = {seed: next(stream) for seed, stream in streams.items()}
        scores = model([batches[member.seed].inputs for member in members], generators)
        targets = torch.stack([batches[member.seed].targets for member in members])
        losses = F.cross_entropy(
            scores.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing
        ).view_as(targets)
        gradients = torch.autograd.grad(losses.mean(1).sum(), list(model.parameters.values()))
        if setup.train.clip_norm:
            _clip(gradients, setup.train.clip_norm)
        step = (epoch - 1) * steps + done
        rates = [m.optim.lr * m.schedule.factor(step, steps, setup.train.epochs) for m in members]
        optimiser.step(gradients, torch.tensor(rates, dtype=torch.float64))
        totals[:, 0] += losses.detach().double().sum(1)
        totals[:, 1:] += 100 * top_misses(scores.detach(), targets)
        counts = counts + class_counts(scores.argmax(-1), targets, scores.shape[-1])
        yield Step(done + 1, steps)
    for index, member in enumerate(members):
        member.weights, member.training_state = model.member(index), optimiser.member_state(index)
    names = [f"train_{name}" for name in Classification.METRICS]
    values = torch.column_stack([totals / len(split), macro_f1(counts)]).tolist()
    return [
        dict(zip(names, own, strict=True)) | {"lr": rate}
        for own, rate in zip(values, rates, strict=True)
    ]


def _clip(gradients: Sequence[Tensor], limit: float) -> None:
    norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    scale = (limit / (norms + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(per_member(scale, gradient))
