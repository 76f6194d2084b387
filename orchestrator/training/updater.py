"""From gradients to new weights: the optimiser, its rates, loss scaling and clipping."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.optim.schedules import Curve, Rates
from orchestrator.optim.selection import names_by_tensor
from orchestrator.training.engine import Setup, Tensors
from orchestrator.training.timeline import Timeline

_SCALER_STATE = ("scale", "_growth_tracker")


class Updater:
    def __init__(self, setup: Setup, parameters: Tensors, scaled: bool) -> None:
        """A tied weight is in `parameters` under each of its names."""
        self._setup, self._by_any_name = setup, parameters
        self._parameters = {names[0]: p for p, names in names_by_tensor(parameters.items()).items()}
        self._schedule: tuple[Curve, Rates] | None = None
        self._scaler = torch.GradScaler(setup.device.type, enabled=scaled)

    @cached_property
    def _optimiser(self) -> torch.optim.Optimizer:
        # Built on first use: evaluation needs none, and the first one imports torch._dynamo.
        optim = self._setup.optim
        return optim.build(optim.grouped(self._by_any_name), self._setup.device)

    def schedule(self, timeline: Timeline, curve: Curve) -> Rates:
        """A function that sets every group's rate for a step, and returns that of `optim.lr`."""
        if self._schedule is None or self._schedule[0] != curve:
            self._schedule = curve, self._rate_setter(timeline, curve)
        return self._schedule[1]

    def _rate_setter(self, timeline: Timeline, curve: Curve) -> Rates:
        setup = self._setup
        peaks = [group["lr"] for group in setup.optim.grouped(self._by_any_name)]
        schedules = {
            peak: setup.schedule.rates(peak, timeline.steps_per_pass, timeline.passes, curve)
            for peak in {setup.optim.lr, *peaks}
        }

        def set_rates(step: int) -> float:
            rates = {peak: schedule(step) for peak, schedule in schedules.items()}
            for group, peak in zip(self._optimiser.param_groups, peaks, strict=True):
                group["lr"] = rates[peak]
            return rates[setup.optim.lr]

        return set_rates

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self, measure: bool, again: Callable[[], Tensor] | None = None) -> Tensor | None:
        """With `measure`, it returns the gradient's norm before clipping.

        `again` computes the step's loss and gradient anew, for an optimiser with a closure.
        """
        norm = self._clip(measure)
        if again:
            self._optimiser.step(partial(self._closure, again))
        else:
            self._scaler.step(self._optimiser)
            self._scaler.update()
        self._forget_gradients()
        return norm if measure else None

    def _closure(self, again: Callable[[], Tensor]) -> Any:
        self._forget_gradients()
        with torch.enable_grad():
            loss = again()
        self._clip(measure=False)
        return loss

    def _clip(self, measure: bool) -> Tensor | None:
        clip_norm, weights = self._setup.train.clip_norm, self._parameters.values()
        if not (measure or clip_norm):
            return None
        self._scaler.unscale_(self._optimiser)
        norm = nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None])
        if clip_norm:
            nn.utils.clip_grads_with_norm_(weights, clip_norm, norm)
        return norm

    def _forget_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> Tensors:
        held = self._scaler.state_dict()
        scaler = {f"scaler/{n}": torch.tensor(held[n]) for n in _SCALER_STATE if n in held}
        return self._setup.optim.state_of(self._optimiser, self._parameters) | scaler

    def restore(self, state: Tensors) -> None:
        self._setup.optim.restore(self._optimiser, self._parameters, state)
        saved = {n: state[f"scaler/{n}"].item() for n in _SCALER_STATE if f"scaler/{n}" in state}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)
