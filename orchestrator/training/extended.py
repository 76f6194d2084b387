"""The local engine with everything that the plain loop leaves out, so that it stays lean."""

import itertools
import math
import time
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch
from orchestrator.owncode.importing import active_code
from orchestrator.owncode.randomness import seed_everything
from orchestrator.seeds import derive_seed
from orchestrator.training.averaging import Average
from orchestrator.training.engine import Metrics, Setup, Step, Tensors
from orchestrator.training.local import GPU_STEPS_PER_LOSS_CHECK, LocalEngine
from orchestrator.training.selection import matches
from orchestrator.training.task import Pass


def needs_extended(setup: Setup) -> bool:
    return bool(setup.train.extensions or setup.optim.groups or active_code())


class ExtendedEngine(LocalEngine):
    """A step is one update of the weights, after `train.accumulate` batches."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        freeze = setup.train.freeze
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if matches(name, freeze):
                parameter.requires_grad_(False)
        self._parameters = {n: p for n, p in self._parameters.items() if p.requires_grad}
        self._frozen_statistics = [
            module
            for name, module in self.model.named_modules()
            if getattr(module, "track_running_stats", False)
            and matches(f"{name}.running_mean", freeze)
        ]
        self._average = Average(self.model, setup.train.ema) if setup.train.ema else None
        self._logged: list[tuple[int, float, Tensor, Tensor]] = []

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return self._setup.optim.grouped(self._parameters)

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        setup, train, split = self._setup, self._setup.train, self._setup.dataset.train
        steps = math.ceil(split.steps(train.batch_size) / train.accumulate)
        check_every = 1 if setup.device.type == "cpu" else GPU_STEPS_PER_LOSS_CHECK
        peaks = [setup.optim.lr, *(group["lr"] for group in self._parameter_groups())]
        rates = {peak: setup.schedule.rates(peak, steps, train.epochs) for peak in set(peaks)}
        groups, step = self._optimiser.param_groups, 0
        yield Step(0, steps)
        seed_everything(derive_seed(setup.seed, "dropout", epoch))
        self._begin_training()
        current = setup.task.start(self.model, training=True)
        order_seed = derive_seed(setup.seed, "batches", epoch)
        batches = split.train_batches(train.batch_size, order_seed, setup.device)
        for done, first in enumerate(batches):
            step = (epoch - 1) * steps + done
            for group, peak in zip(groups, peaks[1:], strict=True):
                group["lr"] = rates[peak](step)
            rest = itertools.islice(batches, train.accumulate - 1)
            loss = self._accumulate(current, itertools.chain([first], rest))
            if (done + 1) % check_every == 0 and not math.isfinite(loss.item()):
                break
            self._update(step + 1, loss)
            yield Step(done + 1, steps)
        if self._average:
            self._average.swap()
        metrics = {f"train_{name}": value for name, value in current.result().items()}
        return metrics | {"lr": rates[setup.optim.lr](step)}

    def _begin_training(self) -> None:
        if self._average:
            self._average.swap()
        self.model.train()
        for module in self._frozen_statistics:
            module.eval()

    def _accumulate(self, current: Pass, batches: Iterable[Batch]) -> Tensor:
        """Leaves the gradient of the mean loss over all the examples, as one large batch would."""
        train = self._setup.train
        shares, losses = [], []
        for batch in batches:
            with self._autocast():
                loss = current.step(batch)
            if train.accumulate > 1:
                shares.append(batch.size / (train.batch_size * train.accumulate))
                loss = loss * shares[-1]
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        if not shares:
            return losses[0]
        torch._foreach_div_(self._gradients(), sum(shares))
        return torch.stack(losses).sum() / sum(shares)

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def _update(self, step: int, loss: Tensor) -> None:
        train, optimiser = self._setup.train, self._optimiser
        logs = train.log_every is not None and step % train.log_every == 0
        if logs or train.clip_norm:
            self._scaler.unscale_(optimiser)
            norm = nn.utils.get_total_norm(self._gradients())
            if train.clip_norm:
                nn.utils.clip_grads_with_norm_(self._parameters.values(), train.clip_norm, norm)
            if logs:
                self._logged.append((step, time.time(), loss, norm))
        self._scaler.step(optimiser)
        self._scaler.update()
        for parameter in self._parameters.values():
            parameter.grad = None
        if self._average:
            self._average.update(step)

    def take_step_metrics(self) -> list[Metrics]:
        logged, self._logged = self._logged, []
        return [
            {"step": step, "time": when, "step_loss": float(loss), "step_grad_norm": float(norm)}
            for step, when, loss, norm in logged
        ]

    def training_state(self) -> Tensors:
        return super().training_state() | (self._average.state() if self._average else {})

    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None:
        super().restore(weights, training_state)
        if self._average:
            self._average.restore(training_state or {})
