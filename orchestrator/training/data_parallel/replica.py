"""One worker's copy of the model. Every worker makes the same calls, in the same order."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.cuda import is_cuda
from orchestrator.data.dataset import Batch
from orchestrator.data.shards import Shard
from orchestrator.nets.norms import fewest_rows
from orchestrator.tasks.devices import moved
from orchestrator.tasks.own import OwnMeter
from orchestrator.tasks.task import Meter
from orchestrator.training.engine import NO_PAST, Metrics, Past, Position, Setup
from orchestrator.training.snapshots import undone
from orchestrator.training.step import TrainStep
from orchestrator.training.trainer import Trainer
from orchestrator.waiting import Waiting


class _Loss(nn.Module):
    """What DistributedDataParallel wraps, since a task may call only a part of the model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # Stays zero. Its gradient brings a worker that has no rows into the exchange.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, loss: Callable[[], Tensor | int]) -> Tensor:
        self.anchor.grad = None
        return self.anchor + loss()


class _SharedStep(TrainStep):
    """The step, with its gradient averaged over the workers."""

    model: nn.Module

    @cached_property
    def _shared(self) -> DistributedDataParallel:
        # Looking for unused weights also keeps the buckets as they are. Otherwise they are
        # rebuilt after the first step, which would round differently after a resume.
        return DistributedDataParallel(_Loss(self.model, self._device), find_unused_parameters=True)

    def exchanging(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._shared.no_sync()

    def forward(
        self, meter: Meter, batch: Batch | None, memory: Any, share: Tensor | float | None
    ) -> tuple[Tensor, Any, Any]:
        measured = [None, None]

        def own() -> Tensor | int:
            if batch is None:
                return 0
            loss, *measured[:] = TrainStep.forward(self, meter, batch, memory, share)
            return loss

        return self._shared(own), measured[0], measured[1]


@contextmanager
def _as_if_alone() -> Iterator[None]:
    """Or else a metric that is made for several workers would add up their copies of itself."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


class Replica(Trainer):
    STEP = _SharedStep
    _step: _SharedStep

    def __init__(self, setup: Setup, rank: int, workers: int) -> None:
        super().__init__(setup, Shard(rank, workers, fewest_rows(setup.model)))
        self._step.model, self._step.checks_loss = self.model, False
        self._seeks_kernels = is_cuda(setup.device) and setup.train.deterministic

    def train_epoch(
        self, epoch: int, past: Past = NO_PAST
    ) -> Generator[Position | Waiting, None, Metrics]:
        if self._seeks_kernels:
            self._seek_kernels()
        metrics = yield from super().train_epoch(epoch, past)
        # All evaluate with the running statistics that are saved, which are the first worker's.
        buffers = dict(self.model.named_buffers())
        first = self._gathered(None if self._shard.rank else moved(buffers, torch.device("cpu")))[0]
        for name, saved in first.items():
            buffers[name].copy_(saved)
        return metrics

    def _start(self, training: bool) -> Meter:
        meter = super()._start(training)
        if isinstance(meter, OwnMeter):
            meter.postpone_updates()
        return meter

    def _seek_kernels(self) -> None:
        """Alone, since a step that the workers share cannot be tried again with other kernels."""
        self._seeks_kernels, setup = False, self._setup
        alone = TrainStep(self._updater, setup.device, self._step.dtype)
        with undone(self.model.train(), setup.device):
            meter, feed = self._start(True), next(self._feeds(0, replace(self._shard, rank=0)))
            step = partial(alone, meter, feed, meter.memory(), None, None, True, None)
            self._graphs.kernels.run(step, self._training.fp32)
        self._updater.abandon_step()

    def _count(self, meter: Meter, mean: Any, record: Any) -> None:
        if mean is not None:
            meter.count(mean, record)
        self._pool(meter)

    def _pool(self, meter: Meter) -> bool:
        """The user's measures have no totals, so they see all outputs. Says if there were any."""
        if not isinstance(meter, OwnMeter) or meter.postponed is None:
            return False
        # Copies, since a view is sent with all that it is a view of, such as the epoch's labels.
        everyone = self._gathered(moved(meter.postponed, torch.device("cpu"), copy=True))
        meter.postponed.clear()
        for pairs in moved(everyone, self._setup.device):
            for seen in pairs:
                meter.observe(seen)
        return any(everyone)

    def _agreed(self, dtype: torch.dtype) -> torch.dtype:
        """Only fp16 scales the loss, so unlike cards would average gradients of unlike scales."""
        chosen = self._gathered(dtype)
        return next(d for d in (torch.float32, torch.float16, torch.bfloat16) if d in chosen)

    def _mean(self, loss: Tensor) -> Tensor:
        part = loss.float() / self._shard.workers
        dist.all_reduce(part)
        return part

    def _result(self, meter: Meter) -> Metrics:
        # In evaluation, another worker may have a batch more.
        while self._pool(meter):
            pass
        for rank, totals in enumerate(self._gathered(meter.totals())):
            if rank != self._shard.rank:
                meter.merge(totals)
        with _as_if_alone():
            return meter.result()

    def _gathered(self, own: Any) -> list[Any]:
        everyone: list[Any] = [None] * self._shard.workers
        dist.all_gather_object(everyone, own)
        return everyone
