"""From gradients to new weights: the optimiser, its rates, loss scaling and clipping."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from orchestrator.engines.engine import Setup, Tensors

_SCALER_STATE = ("scale", "_growth_tracker")


class Updater:
    def __init__(self, setup: Setup, parameters: Tensors, scaled: bool) -> None:
        self._setup, self._parameters = setup, parameters
        self._scaler = torch.GradScaler(setup.device.type, enabled=scaled)

    @cached_property
    def _optimiser(self) -> torch.optim.Optimizer:
        # Built on first use: evaluation needs none, and the first one imports torch._dynamo.
        optim = self._setup.optim
        return optim.build(optim.grouped(self._parameters), self._setup.device)

    def schedule(self, steps_per_epoch: int) -> Callable[[int], float]:
        """A function that sets every group's rate for a step, and returns that of `optim.lr`."""
        setup = self._setup
        peaks = [group["lr"] for group in setup.optim.grouped(self._parameters)]
        schedules = {
            peak: setup.schedule.rates(peak, steps_per_epoch, setup.train.epochs)
            for peak in {setup.optim.lr, *peaks}
        }
        groups = list(zip(self._optimiser.param_groups, peaks, strict=True))

        def set_rates(step: int) -> float:
            rates = {peak: schedule(step) for peak, schedule in schedules.items()}
            for group, peak in groups:
                group["lr"] = rates[peak]
            return rates[setup.optim.lr]

        return set_rates

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def update(self, measure: bool) -> Tensor | None:
        """With `measure`, it returns the gradient's norm before clipping."""
        clip_norm, norm = self._setup.train.clip_norm, None
        if measure or clip_norm:
            self._scaler.unscale_(self._optimiser)
            norm = nn.utils.get_total_norm(self.gradients())
            if clip_norm:
                nn.utils.clip_grads_with_norm_(self._parameters.values(), clip_norm, norm)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm if measure else None

    def state(self) -> Tensors:
        held = self._scaler.state_dict()
        scaler = {f"scaler/{n}": torch.tensor(held[n]) for n in _SCALER_STATE if n in held}
        return self._setup.optim.state_of(self._optimiser, self._parameters) | scaler

    def restore(self, state: Tensors) -> None:
        self._setup.optim.restore(self._optimiser, self._parameters, state)
        saved = {n: state[f"scaler/{n}"].item() for n in _SCALER_STATE if f"scaler/{n}" in state}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)
