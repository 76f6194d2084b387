"""The engine that trains one model in this process."""

import math
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Split
from orchestrator.seeds import derive_seed
from orchestrator.training.engine import (
    ENGINES,
    Engine,
    EngineConfig,
    Metrics,
    Setup,
    Step,
    Tensors,
)

# Reading the loss makes the host wait for a GPU.
GPU_STEPS_PER_LOSS_CHECK = 200


@ENGINES.register("local")
class LocalEngineConfig(EngineConfig):
    EXTENDED = True

    def build(self, setup: Setup) -> Engine:
        from orchestrator.training.extended import ExtendedEngine, needs_extended

        return ExtendedEngine(setup) if needs_extended(setup) else LocalEngine(setup)


class LocalEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.model = channels_last(setup.model.to(setup.device))
        if setup.train.compile:
            self.model.compile()
        self._parameters: Tensors = dict(self.model.named_parameters())
        self._dtype = _compute_dtype(setup.train.precision, setup.device)
        self._scaler = torch.GradScaler(setup.device.type, enabled=self._dtype == torch.float16)
        self._built_optimiser: torch.optim.Optimizer | None = None

    @property
    def _optimiser(self) -> torch.optim.Optimizer:
        # Built on first use: evaluation needs none, and the first one imports torch._dynamo.
        if self._built_optimiser is None:
            setup = self._setup
            self._built_optimiser = setup.optim.build(self._parameter_groups(), setup.device)
        return self._built_optimiser

    def _parameter_groups(self) -> Iterable[Any]:
        return self._parameters.values()

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        setup, split = self._setup, self._setup.dataset.train
        steps = split.steps(setup.train.batch_size)
        check_every = 1 if setup.device.type == "cpu" else GPU_STEPS_PER_LOSS_CHECK
        optimiser, rate = self._optimiser, 0.0
        yield Step(0, steps)
        torch.manual_seed(derive_seed(setup.seed, "dropout", epoch))
        order_seed = derive_seed(setup.seed, "batches", epoch)
        self.model.train()
        current = setup.task.start(self.model, training=True)
        for done, batch in enumerate(
            split.train_batches(setup.train.batch_size, order_seed, setup.device)
        ):
            step = (epoch - 1) * steps + done
            rate = setup.optim.lr * setup.schedule.factor(step, steps, setup.train.epochs)
            for group in optimiser.param_groups:
                group["lr"] = rate
            with self._autocast():
                loss = current.step(batch)
            if (done + 1) % check_every == 0 and not math.isfinite(loss.item()):
                break
            self._descend(loss)
            yield Step(done + 1, steps)
        return {**{f"train_{name}": value for name, value in current.result().items()}, "lr": rate}

    def _descend(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()
        if self._setup.train.clip_norm:
            self._scaler.unscale_(self._optimiser)
            nn.utils.clip_grad_norm_(self._parameters.values(), self._setup.train.clip_norm)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        for parameter in self._parameters.values():
            parameter.grad = None

    def evaluate(self, split: Split) -> Metrics:
        """In fp32 and uncompiled, so that the metrics describe the checkpoint on any device."""
        self.model.eval()
        current = self._setup.task.start(self.model, training=False)
        compiled = self._setup.train.compile
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if compiled else nullcontext(),
        ):
            for batch in split.eval_batches(self._setup.train.eval_batch_size, self._setup.device):
                current.step(batch)
        return current.result()

    def weights(self) -> Tensors:
        return self.model.state_dict()

    def training_state(self) -> Tensors:
        scaler = {
            f"scaler/{name}": torch.tensor(value)
            for name, value in self._scaler.state_dict().items()
            if name in ("scale", "_growth_tracker")
        }
        return self._setup.optim.state_of(self._optimiser, self._parameters) | scaler

    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None:
        self.model.load_state_dict(weights)
        if training_state is not None:
            self._setup.optim.restore(self._optimiser, self._parameters, training_state)
            saved = {
                key.removeprefix("scaler/"): value.item()
                for key, value in training_state.items()
                if key.startswith("scaler/")
            }
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self._setup.device.type, self._dtype)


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
