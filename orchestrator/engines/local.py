"""The engine that trains one model in this process."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Batch, Split
from orchestrator.data.portions import WHOLE, Portion
from orchestrator.engines.engine import (
    ENGINES,
    Engine,
    EngineConfig,
    Metrics,
    Midway,
    Setup,
    Step,
    Tensors,
)
from orchestrator.engines.generators import generator_states, restore_generators
from orchestrator.engines.updater import Updater
from orchestrator.optim.averaging import Average
from orchestrator.optim.selection import matches
from orchestrator.seeds import derive_seed
from orchestrator.tasks.devices import moved
from orchestrator.tasks.task import Meter
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.randomness import seed_everything

# Reading the loss makes the host wait for a GPU, and a worker for the others.
_STEPS_PER_COSTLY_LOSS_CHECK = 200


@ENGINES.register("local")
class LocalEngineConfig(EngineConfig):
    EXTENDED = True

    def build(self, setup: Setup) -> Engine:
        return LocalEngine(setup)


class LocalEngine(Engine):
    """A step is one update of the weights, after `train.accumulate` batches."""

    def __init__(self, setup: Setup, portion: Portion = WHOLE) -> None:
        self._setup, self._portion = setup, portion
        self.model = channels_last(setup.model.to(setup.device))
        if setup.train.compile:
            self.model.compile()
        self._frozen_statistics = _freeze(self.model, setup.train.freeze)
        trained: Tensors = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self._dtype = self._agreed(_compute_dtype(setup.train.precision, setup.device))
        self._updater = Updater(setup, trained, scaled=self._dtype == torch.float16)
        self._average = Average(self.model, setup.train.ema) if setup.train.ema else None
        self._logged: list[tuple[int, float, Tensor | float, Tensor | float]] = []
        self._resumed: Midway | None = None
        # The meter of the epoch that is under way, and its steps so far.
        self._under_way: tuple[Meter, int] | None = None

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        setup, train, split = self._setup, self._setup.train, self._setup.dataset.train
        sizes, resumed = split.sizes(train.batch_size), self._resumed
        steps, begun = math.ceil(len(sizes) / train.accumulate), resumed.steps if resumed else 0
        cheap = setup.device.type == "cpu" and self._portion.workers == 1
        check_every = 1 if cheap else _STEPS_PER_COSTLY_LOSS_CHECK
        set_rates, step = self._updater.schedule(steps), (epoch - 1) * steps + begun
        self._resumed = None
        yield Step(begun, steps)
        meter = self._begin(epoch, resumed)
        portion = replace(self._portion, skipped=begun * train.accumulate)
        order_seed = derive_seed(setup.seed, "batches", epoch)
        batches = split.train_batches(train.batch_size, order_seed, setup.device, portion)
        for done in range(begun + 1, steps + 1):
            set_rates(step)
            step += 1
            now = sizes[(done - 1) * train.accumulate : done * train.accumulate]
            loss = self._accumulate(meter, batches, now)
            if done % check_every == 0 and not math.isfinite(self._of_all(loss).item()):
                break
            self._update(step, loss)
            self._under_way = meter, done
            yield Step(done, steps)
        self._under_way = None
        self._swap_average()
        metrics = {f"train_{name}": value for name, value in self._result(meter).items()}
        return metrics | {"lr": set_rates(step - 1)}

    def _begin(self, epoch: int, resumed: Midway | None) -> Meter:
        setup, portion = self._setup, self._portion
        # A resume that has no generator's state to restore must not repeat the epoch's draws.
        stream = (portion.rank, resumed.steps if resumed else 0)
        seed = seed_everything if active_code() else torch.manual_seed
        seed(derive_seed(setup.seed, "dropout", epoch, *(stream if any(stream) else ())))
        self._swap_average()
        self.model.train()
        for module in self._frozen_statistics:
            module.eval()
        meter = self._start(training=True)
        if resumed:
            for worker in resumed.workers[portion.rank :: portion.workers]:
                if worker["tally"] is not None:
                    meter.add(worker["tally"])
            meter.carry_on([worker["carried"] for worker in resumed.workers], portion)
            if portion.rank < len(resumed.workers):
                restore_generators(resumed.workers[portion.rank]["generators"], setup.device)
        return meter

    def _start(self, training: bool) -> Meter:
        return self._setup.task.start(self.model, training)

    def _accumulate(self, meter: Meter, batches: Iterator[Batch], sizes: list[int]) -> Tensor:
        """Leaves the gradient of the mean loss over all the examples, as one large batch would."""
        train = self._setup.train
        if train.accumulate == 1:
            return self._backward(meter, batches, sizes[0], 1.0, last=True)
        shares = [size / (train.batch_size * train.accumulate) for size in sizes]
        losses = [
            self._backward(meter, batches, size, share, last=number == len(sizes))
            for number, (size, share) in enumerate(zip(sizes, shares, strict=True), 1)
        ]
        torch._foreach_div_(self._updater.gradients(), sum(shares))
        return torch.stack(losses).sum() / sum(shares)

    def _backward(
        self, meter: Meter, batches: Iterator[Batch], size: int, share: float, last: bool
    ) -> Tensor:
        """Adds `share` of the gradient of the next batch, which has `size` examples in all."""
        batch = next(batches)
        with self._autocast():
            loss = meter.step(batch)
        loss = loss if share == 1 else loss * share
        self._updater.backward(loss)
        return loss.detach()

    def _agreed(self, dtype: torch.dtype) -> torch.dtype:
        """The precision of all workers, given this one's choice."""
        return dtype

    def _of_all(self, loss: Tensor) -> Tensor:
        """The loss over the examples of all workers."""
        return loss

    def _result(self, meter: Meter) -> Metrics:
        return meter.result()

    def _update(self, step: int, loss: Tensor) -> None:
        every = self._setup.train.log_every
        norm = self._updater.update(measure=every is not None and step % every == 0)
        if norm is not None:
            self._logged.append((step, time.time(), self._of_all(loss), norm))
        if self._average:
            self._average.update(step)

    def _swap_average(self) -> None:
        if self._average:
            self._average.swap()

    def evaluate(self, split: Split) -> Metrics:
        """In fp32 and uncompiled, so that the metrics describe the checkpoint on any device."""
        setup = self._setup
        self.model.eval()
        meter = self._start(training=False)
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if setup.train.compile else nullcontext(),
        ):
            size = setup.train.eval_batch_size
            self._score(meter, split.eval_batches(size, setup.device, self._portion))
        return self._result(meter)

    def _score(self, meter: Meter, batches: Iterator[Batch]) -> None:
        for batch in batches:
            meter.step(batch)

    @torch.no_grad()
    def artifacts(self) -> dict[str, bytes]:
        setup = self._setup
        return setup.task.artifacts(self.model.eval(), setup.dataset, setup.device)

    def weights(self) -> Tensors:
        return self.model.state_dict()

    def training_state(self) -> Tensors:
        return self._updater.state() | (self._average.state() if self._average else {})

    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None:
        self.model.load_state_dict(weights)
        if training_state is not None:
            self._updater.restore(training_state)
        if self._average:
            self._average.restore(training_state or {})

    def snapshot(self) -> tuple[Tensors, Tensors, Midway]:
        # As in an epoch's checkpoint, the model is the average.
        self._swap_average()
        held = self.weights(), self.training_state()
        weights, state = moved(held, torch.device("cpu"), copy=self._average is not None)
        self._swap_average()
        return weights, state, self.midway()

    def midway(self) -> Midway:
        assert self._under_way is not None
        meter, steps = self._under_way
        own = {
            "tally": meter.tally(),
            "carried": meter.carried(),
            "generators": generator_states(self._setup.device),
        }
        return Midway(steps, self._step_metrics(), [own])

    def go_on_from(self, midway: Midway) -> None:
        self._resumed = midway
        self._logged = [
            (int(line["step"]), line["time"], line["step_loss"], line["step_grad_norm"])
            for line in midway.logged
        ]

    def take_step_metrics(self) -> list[Metrics]:
        lines, self._logged = self._step_metrics(), []
        return lines

    def _step_metrics(self) -> list[Metrics]:
        return [
            {"step": step, "time": when, "step_loss": float(loss), "step_grad_norm": float(norm)}
            for step, when, loss, norm in self._logged
        ]

    def _autocast(self) -> AbstractContextManager[Any]:
        full = self._dtype == torch.float32
        return nullcontext() if full else torch.autocast(self._setup.device.type, self._dtype)


def _freeze(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Returns the modules whose running statistics are frozen too."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if matches(name, patterns):
            parameter.requires_grad_(False)
    return [
        module
        for name, module in model.named_modules()
        if getattr(module, "track_running_stats", False)
        and matches(f"{name}.running_mean", patterns)
    ]


def channels_last(model: nn.Module) -> nn.Module:
    parts = (part for part in model.modules() if "keeps_layout" in vars(part))
    kept = {parameter for part in parts for parameter in part.parameters()}
    for parameter in model.parameters():
        if parameter.dim() == 4 and parameter not in kept:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
