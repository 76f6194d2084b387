"""One worker's copy of the model. Every worker makes the same calls, in the same order."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.data.dataset import Batch
from orchestrator.data.shards import Shard
from orchestrator.nets.norms import fewest_rows
from orchestrator.tasks.devices import moved
from orchestrator.tasks.own import OwnMeter
from orchestrator.tasks.task import Meter
from orchestrator.training.engine import Metrics, Setup, Step
from orchestrator.training.local import LocalEngine


class _Loss(nn.Module):
    """What DistributedDataParallel wraps, since a task may call only a part of the model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # Stays zero. Its gradient brings a worker that has no rows into the exchange.
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, meter: Meter, batch: Batch | None, weight: Tensor | float) -> Tensor:
        self.anchor.grad = None
        return self.anchor + (0 if batch is None else meter.step(batch) * weight)


@contextmanager
def _as_if_alone() -> Iterator[None]:
    """Or else a metric that is made for several workers would add up their copies of itself."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


class Replica(LocalEngine):
    def __init__(self, setup: Setup, rank: int, workers: int) -> None:
        super().__init__(setup, Shard(rank, workers, fewest_rows(setup.model)))

    @cached_property
    def _shared(self) -> DistributedDataParallel:
        # Looking for unused weights also keeps the buckets as they are. Otherwise they are
        # rebuilt after the first step, which would round differently after a resume.
        loss = _Loss(self.model, self._setup.device)
        return DistributedDataParallel(loss, find_unused_parameters=True)

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        metrics = yield from super().train_epoch(epoch)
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

    def _backward(
        self, meter: Meter, batch: Batch | None, share: Tensor | float | None, last: bool
    ) -> Tensor:
        with nullcontext() if last else self._shared.no_sync():
            with self._autocast():
                loss: Tensor = self._shared(meter, batch, share)
            self._updater.backward(loss)
        self._pool(meter)
        return loss.detach()

    def _score(self, meter: Meter, batches: Iterator[Batch]) -> None:
        for batch in batches:
            meter.step(batch)
            self._pool(meter)
        # Another worker may have a batch more.
        while self._pool(meter):
            pass

    def _pool(self, meter: Meter) -> bool:
        """The user's measures have no tally, so they see all outputs. Says if there were any."""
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

    def _of_all(self, loss: Tensor) -> Tensor:
        part = loss.float() / self._shard.workers
        dist.all_reduce(part)
        return part

    def _result(self, meter: Meter) -> Metrics:
        for rank, tally in enumerate(self._gathered(meter.tally())):
            if rank != self._shard.rank:
                meter.add(tally)
        with _as_if_alone():
            return meter.result()

    def _gathered(self, own: Any) -> list[Any]:
        everyone: list[Any] = [None] * self._shard.workers
        dist.all_gather_object(everyone, own)
        return everyone
