"""The one training step. It runs on a CPU and on a GPU, and is what a graph replays."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.data.dataset import Batch, Feed
from orchestrator.tasks.task import Meter
from orchestrator.training.updater import Settings, Updater


class Update(NamedTuple):
    """What follows a step's last batch."""

    settings: Settings
    measures_norm: bool = False
    # Computes the step's loss and gradient anew, for an optimiser with a closure.
    closure: Callable[[], Tensor] | None = None


class Stepped(NamedTuple):
    # The batch's mean loss and record, for its meter to count.
    mean: Tensor | None
    record: Any
    # Of the step's batches so far.
    loss: Tensor
    # Of the gradient, before clipping.
    norm: Tensor | None = None
    diverged: bool = False


class TrainStep:
    """All that differs from one call to the next is in its arguments and in tensors.

    So a graph that was captured from one call is right for every call with the same shapes.
    """

    def __init__(self, updater: Updater, device: torch.device, dtype: torch.dtype) -> None:
        self._updater, self._device, self.dtype = updater, device, dtype
        # Reading the loss makes the host wait for a GPU, so there the trainer does it seldom.
        self.checks_loss = device.type == "cpu"

    def __call__(
        self,
        meter: Meter,
        feed: Feed | None,
        memory: Any,
        share: Tensor | float | None,
        earlier: Tensor | None,
        is_last: bool,
        update: Update | None,
    ) -> Stepped:
        """Takes one batch. `earlier` is the loss of those before it under `train.accumulate`."""
        batch = feed.batch() if feed else None
        with self.exchanging(is_last):
            with self.autocast():
                loss, mean, record = self.forward(meter, batch, memory, share)
            self._updater.backward(loss, earlier is None, is_last)
        loss = mean if share is None else loss.detach()
        loss = loss if earlier is None else earlier + loss
        if update is None:
            return Stepped(mean, record, loss)
        if self.checks_loss and not math.isfinite(loss.item()):
            return Stepped(mean, record, loss, diverged=True)
        return Stepped(mean, record, loss, self._updater.update(*update))

    def forward(
        self, meter: Meter, batch: Batch | None, memory: Any, share: Tensor | float | None
    ) -> tuple[Tensor, Any, Any]:
        """What to differentiate, and the meter's mean loss and record."""
        assert batch is not None
        mean, record = meter.measure(batch, memory)
        return mean if share is None else mean * share, mean.detach(), record

    def exchanging(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around the forward and the backward pass, for workers that share their gradients."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        # Its cache of cast weights must not outlive a capture.
        kind = self._device.type
        return torch.autocast(kind, self.dtype, cache_enabled=kind == "cpu")
