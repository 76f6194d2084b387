"""The user's own optimiser and schedule."""

import inspect
import math
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from orchestrator.errors import BadInput, UserCodeError
from orchestrator.optim.optimisers import OPTIMISERS, OptimConfig, laid_out_like
from orchestrator.optim.schedules import (
    NO_SERIES,
    SCHEDULES,
    Constant,
    Mode,
    Rates,
    Schedule,
    Series,
    plain_metric,
    rate_after,
    stand_in,
)
from orchestrator.schema import NonNegative
from orchestrator.trees import TARGET
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.serialising import pack, unpack
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_TENSORS, _LAYOUT = "own_optim/", "own_optim_layout"
_WARMUPS = ("warmup_steps", "warmup_fraction")


@OPTIMISERS.register_own
class OwnOptim(Call, OptimConfig):
    """Called as `target(parameter_groups, lr=lr, **arguments)`."""

    OWN_KEYS = ("lr", "groups")

    name: str = "python"
    lr: NonNegative = 1e-3

    def check(self) -> None:
        self.bind("optim", 1, lr=self.lr)

    def build(self, parameters: Iterable[Any], device: torch.device) -> Optimizer:
        optimiser = self.call("optim", parameters, lr=self.lr)
        if not isinstance(optimiser, Optimizer):
            raise BadInput(f"optim: {self.target} gave no torch.optim.Optimizer.")
        return optimiser

    def needs_closure(self) -> bool:
        """LBFGS says so in its signature, but others, such as SAM, only when they step."""
        weight = torch.ones(2, 2, requires_grad=True)
        weight.grad = torch.ones(2, 2)
        kind = self.resolve("optim")
        if inspect.isclass(kind) and kind.__module__.startswith("torch.optim"):
            return kind is torch.optim.LBFGS
        with generators_kept():
            try:
                optimiser = self.build([{"params": [weight], "lr": self.lr}], weight.device)
            except UserCodeError:  # It wants the real weights, such as some on a GPU.
                return False
            if "closure" not in inspect.signature(optimiser.step).parameters:
                return False
            try:
                optimiser.step()
            except (TypeError, ValueError, AssertionError, RuntimeError):
                return True
        return False

    def state_of(self, optimiser: Optimizer, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """All of it, since it may hold plain numbers and lists, also in its parameter groups."""
        tensors, layout = pack(optimiser.state_dict())
        return {_TENSORS + name: tensor for name, tensor in tensors.items()} | {_LAYOUT: layout}

    def restore(
        self, optimiser: Optimizer, parameters: dict[str, Tensor], state: dict[str, Tensor]
    ) -> None:
        tensors = {name.removeprefix(_TENSORS): tensor for name, tensor in state.items()}
        configured = {*self.arguments, "weight_decay"}
        settings = [{k: g[k] for k in configured if k in g} for g in optimiser.param_groups]
        optimiser.load_state_dict(unpack(tensors, state[_LAYOUT]))
        for group, setting in zip(optimiser.param_groups, settings, strict=True):
            group.update(setting)
            for parameter in group["params"]:
                slots = optimiser.state.get(parameter, {})
                for slot, saved in slots.items():
                    if isinstance(saved, Tensor) and saved.dim() and saved.shape == parameter.shape:
                        slots[slot] = laid_out_like(parameter, saved)


@SCHEDULES.register_own
class OwnSchedule(Call, Schedule):
    """A function of (position, epochs), or one of PyTorch's scheduler classes."""

    OWN_KEYS = ("warmup_epochs", "interval")

    name: str = "python"
    # How often a scheduler's step() is called.
    interval: Literal["epoch", "step"] = "epoch"

    def shape(self, position: float, epochs: float, warmup: float) -> float:
        raise NotImplementedError("Ask for its `rates`.")

    def watched(self, objective: str, mode: Mode) -> tuple[str, Mode] | None:
        call, _ = self._parts()
        if not _takes_optimiser(call, "schedule"):
            return None
        scheduler = _scheduler(call, "schedule", stand_in(1.0))
        if not isinstance(scheduler, ReduceLROnPlateau):
            return None
        metric, mode = plain_metric(objective, mode)
        if self.arguments.get("mode", mode) == mode:
            return metric, mode
        return ("neg_loss", "max") if mode == "min" else ("val_loss", "min")

    def rates(
        self, lr: float, steps_per_epoch: int, epochs: float, series: Series = NO_SERIES
    ) -> Rates:
        call, warmup = self._parts()

        def ramp(step: int) -> float:
            return warmup.ramp(step, steps_per_epoch, epochs)

        if _takes_optimiser(call, "schedule"):
            replayed = self._replayed(call, lr, series)
            every = steps_per_epoch if self.interval == "epoch" else 1
            return lambda step: ramp(step) * replayed(step // every)
        shape = call.bind("schedule", 2)

        def rate(step: int) -> float:
            share = float(shape(step / steps_per_epoch, epochs))
            if not 0 <= share < math.inf:
                raise BadInput(f"schedule: {self.target} gave {share} as the share of optim.lr.")
            return lr * ramp(step) * share

        return rate

    def _parts(self) -> tuple[Call, Schedule]:
        """The user's call and the warm-up, whose keys are arguments if the target takes them."""
        parameters = self.parameters("schedule")
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        ours = [] if takes_any else [key for key in _WARMUPS if key not in parameters]
        theirs = {key: value for key, value in self.arguments.items() if key not in ours}
        keys = {key: self.arguments[key] for key in ours if key in self.arguments}
        keys |= {"name": "constant", "warmup_epochs": self.warmup_epochs}
        return self.model_copy(update={"arguments": theirs}), Constant.parse(keys, "schedule")

    def _replayed(self, call: Call, lr: float, series: Series) -> Rates:
        optimiser = stand_in(lr)
        scheduler = _scheduler(call, "schedule", optimiser)
        if isinstance(scheduler, ReduceLROnPlateau):
            fallen = rate_after(scheduler, series)
            return lambda tick: fallen
        rates = [float(optimiser.param_groups[0]["lr"])]

        def rate(tick: int) -> float:
            while len(rates) <= tick:
                self._require_length(scheduler, len(rates), tick)
                # It would warn that the stand-in never steps.
                with user_errors("schedule"), warnings.catch_warnings(action="ignore"):
                    scheduler.step()
                rates.append(float(optimiser.param_groups[0]["lr"]))
            return rates[tick]

        return rate

    def _require_length(self, scheduler: Any, tick: int, wanted: int) -> None:
        if isinstance(scheduler, OneCycleLR) and tick > scheduler.total_steps:
            raise BadInput(
                f"schedule: {self.target} ends after {scheduler.total_steps} steps, and this run "
                f"needs {wanted + 1}. Set schedule.total_steps={wanted + 1}. To train a finished "
                "run for longer, start a new one from its weights with reload=RUN."
            )


def _takes_optimiser(call: Call, key: str) -> bool:
    first = next(iter(call.parameters(key)), "")
    return inspect.isclass(call.resolve(key)) or first.startswith("opt")


def _scheduler(call: Call, key: str, optimiser: Optimizer) -> Any:
    """Those inside it, as in SequentialLR and ChainedScheduler, get the optimiser too."""
    of_pytorch = call.target.startswith("torch.optim.")

    def nested(value: Any, place: str) -> Any:
        if isinstance(value, list):
            return [nested(item, f"{place}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, dict) or TARGET not in value or "optimizer" in value:
            return value
        inner = Call.parse({k: v for k, v in value.items() if k != "_partial_"}, place)
        left_to_the_user = value.get("_partial_") and not of_pytorch
        if left_to_the_user or "optimizer" not in inner.parameters(place):
            return value
        return _scheduler(inner, place, optimiser)

    recursive = call.arguments.get("_recursive_", True)
    built = {k: nested(v, f"{key}.{k}") for k, v in call.arguments.items() if recursive}
    if "optimizer" in list(call.parameters(key))[1:]:
        return call.call(key, optimizer=optimiser, **built)
    return call.call(key, optimiser, **built)
