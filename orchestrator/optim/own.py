"""The user's own optimiser and schedule."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.errors import BadInput
from orchestrator.optim.optimisers import OPTIMISERS, OptimConfig, laid_out_like
from orchestrator.optim.schedules import SCHEDULES, Schedule
from orchestrator.schema import NonNegative
from orchestrator.usercode.packing import pack, unpack
from orchestrator.usercode.targets import Call

_TENSORS, _LAYOUT = "own_optim/", "own_optim_layout"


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

    def shape(self, position: float, epochs: int) -> float:
        return float(self.call("schedule", position, epochs))

    def rates(self, lr: float, steps_per_epoch: int, epochs: int) -> Callable[[int], float]:
        if self._takes_optimiser():
            replayed = self._replayed(lr)
            every = steps_per_epoch if self.interval == "epoch" else 1
            return lambda step: self.ramp(step, steps_per_epoch) * replayed(step // every)
        shape = self.bind("schedule", 2)

        def rate(step: int) -> float:
            share = float(shape(step / steps_per_epoch, epochs))
            if not 0 <= share < math.inf:
                raise BadInput(f"schedule: {self.target} gave {share} as the share of optim.lr.")
            return lr * self.ramp(step, steps_per_epoch) * share

        return rate

    def _takes_optimiser(self) -> bool:
        first = next(iter(self.parameters("schedule")), "")
        return inspect.isclass(self.resolve("schedule")) or first.startswith("opt")

    def _replayed(self, lr: float) -> Callable[[int], float]:
        """The scheduler runs on a stand-in from its first step, so it has no state to save."""
        stand_in = torch.optim.SGD([torch.zeros(1)], lr, momentum=0.9)
        scheduler = self.call("schedule", stand_in)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise BadInput(
                "schedule: a schedule depends on the position alone, and this one reads a metric. "
                "Use it in a training function of your own (trainer._target_)."
            )
        rates = [float(stand_in.param_groups[0]["lr"])]

        def rate(tick: int) -> float:
            while len(rates) <= tick:
                with warnings.catch_warnings(action="ignore"):  # the stand-in never steps
                    scheduler.step()
                rates.append(float(stand_in.param_groups[0]["lr"]))
            return rates[tick]

        return rate
