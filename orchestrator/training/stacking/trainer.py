"""Trains trials that differ only in their optimiser's values or their seed as one model."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, Feed
from orchestrator.data.shards import Shard
from orchestrator.optim.optimisers import OptimConfig
from orchestrator.optim.schedules import Rates, Schedule, Series
from orchestrator.seeds import derive_seed
from orchestrator.tasks.classification import Classification, scorer
from orchestrator.tasks.task import Meter, Task
from orchestrator.training.engine import Metrics, Position, Setup, State
from orchestrator.training.stacking.model import StackedModel
from orchestrator.training.stacking.optimisers import STACKED_OPTIMISERS, per_member
from orchestrator.training.step import Stepped
from orchestrator.training.timeline import Timeline
from orchestrator.training.trainer import Trainer
from orchestrator.training.updater import Settings, Updater
from orchestrator.waiting import Waiting

# The members' meters see the outputs of several steps at once, up to this many values.
_PENDING_OUTPUTS = 1 << 22


@dataclass
class Member:
    seed: int
    optim: OptimConfig
    schedule: Schedule
    state: State


class StackedTrainer(Trainer):
    """For one epoch, in fp32 on a CPU. `setup` gives all that the members share.

    No operation mixes members, so one whose loss is not finite harms only itself.
    """

    _updater: "_StackedUpdater"

    def __init__(self, setup: Setup, members: Sequence[Member], epoch: int) -> None:
        self._count_of_members, self._epoch = len(members), epoch
        # A stack of one takes other kernels, and would round unlike the same member among others.
        self._members = members = [*members, replace(members[0])] if len(members) == 1 else members
        self._stack = StackedModel(
            scorer(setup.model) if isinstance(setup.task, Classification) else setup.model,
            [member.state.weights for member in members],
            [derive_seed(member.seed, "dropout", epoch) for member in members],
        )
        self._meter = _StackedMeter(setup.task, self._stack, len(members))
        super().__init__(replace(setup, model=nn.Identity()))
        self._step.checks_loss = False

    def train_members(self) -> Generator[Position | Waiting, None, list[Metrics]]:
        """Also gives each member its new state."""
        yield from self.train_epoch(self._epoch)
        states = map(State, self._stack.members(), self._updater.stacked.states())
        for member, state in zip(self._members, states, strict=True):
            member.state = state
        return [
            {f"train_{name}": value for name, value in result.items()} | {"lr": rate}
            for result, rate in zip(self._meter.results(), self._updater.rates, strict=True)
        ][: self._count_of_members]

    def _make_updater(self, scaled: bool) -> Updater:
        return _StackedUpdater(self._setup, self._members, self._stack)

    def _start(self, training: bool) -> Meter:
        return self._meter

    def _diverged(self, stepped: Stepped) -> bool:
        return False

    def _feeds(self, seed: int, shard: Shard) -> Iterator[Feed]:
        seeds = [member.seed for member in self._members]
        streams = {seed: Trainer._feeds(self, seed, shard) for seed in set(seeds)}
        for feeds in zip(*streams.values(), strict=True):
            by_seed = dict(zip(streams, map(Feed.batch, feeds), strict=True))
            inputs, targets = zip(*map(by_seed.__getitem__, seeds), strict=True)
            yield Feed(Batch, (inputs, _joined(torch.stack, targets)), feeds[0].size)


class _StackedUpdater(Updater):
    def __init__(self, setup: Setup, members: Sequence[Member], stack: StackedModel) -> None:
        super().__init__(setup, scaled=False)
        self._members, self._weights = members, list(stack.parameters.values())
        self.stacked = STACKED_OPTIMISERS[setup.optim.name](
            [member.optim for member in members],
            {name: weight.detach() for name, weight in stack.parameters.items()},
            [member.state.training or {} for member in members],
        )
        # Each member's, in the last step.
        self.rates: list[float] = []

    def schedule(
        self, timeline: Timeline, series: Series, steps: range
    ) -> tuple[Iterator[Settings], Rates]:
        length = timeline.steps_per_pass, timeline.passes
        rates = [member.schedule.rates(member.optim.lr, *length) for member in self._members]
        return ([rate(step) for rate in rates] for step in steps), rates[0]

    def backward(self, loss: Tensor, is_first: bool, is_last: bool) -> None:
        self._gradients = torch.autograd.grad(loss, self._weights)

    def update(
        self, settings: Settings, measures_norm: bool, closure: Callable[[], Tensor] | None
    ) -> None:
        if limit := self._setup.train.clip_norm:
            each = [gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in self._gradients]
            scale = (limit / (torch.stack(each).norm(dim=0) + 1e-6)).clamp(max=1)
            for gradient in self._gradients:
                gradient.mul_(per_member(scale, gradient))
        assert isinstance(settings, list)
        self.rates = settings
        self.stacked.step(self._gradients, torch.tensor(settings, dtype=torch.float64))


class _StackedMeter(Meter):
    """The task's own loss and metrics, for the outputs of a stack. Its loss is the members' sum."""

    def __init__(self, task: Task, stack: StackedModel, members: int) -> None:
        self._task, self._stack, self._given = task, stack, nn.Identity()
        self._meters = [task.start(self._given, True) for _ in range(members)]
        # Only then does a member's gradient round alike however many others there are.
        is_plain = isinstance(task, Classification) and not task.label_smoothing
        self._is_one_mean = is_plain and self._meters[0].divides_by_examples
        self._pending: list[tuple[Tensor, Any]] = []

    def measure(self, batch: Batch, memory: None) -> tuple[Tensor, Any]:
        outputs = self._stack(batch.inputs)
        if self._is_one_mean:  # Under vmap, cross-entropy runs in Python and imports SymPy.
            loss = self._loss(outputs.flatten(0, 1), batch.targets.flatten(0, 1)) * len(outputs)
        else:
            loss = torch.vmap(self._loss)(outputs, batch.targets).sum()
        return loss, (outputs.detach(), batch.targets)

    def _loss(self, outputs: Tensor, targets: Any) -> Tensor:
        return self._meters[0].measure(Batch(outputs, targets), None)[0]

    def count(self, loss: Tensor, record: Any) -> None:
        if len(self._pending) * record[0].numel() > _PENDING_OUTPUTS:
            self._fold()
        self._pending.append(record)

    def results(self) -> list[Metrics]:
        self._fold()
        return [meter.result() for meter in self._meters]

    def result(self) -> Metrics:
        """None belongs to the stack as a whole."""
        return {}

    def totals(self) -> Any:
        raise NotImplementedError("A stack is saved only between epochs.")

    def merge(self, totals: Any) -> None:
        raise NotImplementedError("A stack is saved only between epochs.")

    def _fold(self) -> None:
        parts, self._pending = zip(*self._pending, strict=True), []
        outputs, targets = (_joined(lambda some: torch.cat(some, 1), part) for part in parts)
        for member, meter in enumerate(self._meters):
            own = [t[member] for t in targets] if isinstance(targets, list) else targets[member]
            meter.step(Batch(outputs[member], own))


def _joined(join: Any, parts: Sequence[Any]) -> Any:
    """A regression's targets are a list of tensors."""
    return list(map(join, zip(*parts, strict=True))) if isinstance(parts[0], list) else join(parts)
