"""From gradients to new weights: the optimiser, its rates, loss scaling, clipping, averaging."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from orchestrator.cuda import is_cuda, upload
from orchestrator.optim.averaging import Average
from orchestrator.optim.schedules import Rates, Series
from orchestrator.optim.selection import names_by_tensor
from orchestrator.training.engine import Setup, Tensors
from orchestrator.training.timeline import Timeline

# The numbers of one update, such as its rates. As a tensor, they can change under a graph.
Settings: TypeAlias = list[float] | Tensor

_SCALER_STATE = ("scale", "_growth_tracker")
_STEPS_PER_UPLOAD = 512


class Updater:
    def __init__(self, setup: Setup, scaled: bool) -> None:
        self._setup = setup
        named = setup.model.named_parameters(remove_duplicate=False)
        # A tied weight is in here under each of its names.
        self._by_any_name: Tensors = {name: p for name, p in named if p.requires_grad}
        by_tensor = names_by_tensor(self._by_any_name.items())
        self._parameters = {names[0]: p for p, names in by_tensor.items()}
        self._schedules: tuple[Series, dict[float, Rates]] | None = None
        self._scaler = torch.GradScaler(setup.device.type, enabled=scaled)
        self._average = Average(setup.model, setup.train.ema) if setup.train.ema else None
        # Graphs hand a step's gradient on from batch to batch in tensors that never move.
        self.keeps_sums = False
        self._sums: dict[Tensor, Tensor] = {}
        self._summed: list[Tensor] = []

    @cached_property
    def _optimiser(self) -> torch.optim.Optimizer:
        # Built on first use: evaluation needs none, and the first one imports torch._dynamo.
        optim = self._setup.optim
        return optim.build(optim.grouped(self._by_any_name), self._setup.device)

    @cached_property
    def _peaks(self) -> list[float]:
        return [group["lr"] for group in self._setup.optim.grouped(self._by_any_name)]

    @cached_property
    def _on_device(self) -> Tensor | None:
        """The current settings, for an optimiser that can read its rates from the card."""
        groups, device = self._optimiser.param_groups, self._setup.device
        is_known = type(self._optimiser).__module__.startswith(("torch.", "orchestrator."))
        reads_them = all(group.get("fused") or group.get("capturable") for group in groups)
        if not (is_cuda(device) and is_known and reads_them):
            return None
        return torch.zeros(len(groups) + 1, device=device)

    def schedule(
        self, timeline: Timeline, series: Series, steps: range
    ) -> tuple[Iterator[Settings], Rates]:
        """The settings of these steps, and the rate that stands for `optim.lr` at any step.

        They are each group's rate, and then the weight with which the step enters the average.
        """
        setup, average = self._setup, self._average
        if self._schedules is None or self._schedules[0] != series:
            length = timeline.steps_per_pass, timeline.passes
            peaks = {setup.optim.lr, *self._peaks}
            self._schedules = series, {p: setup.schedule.rates(p, *length, series) for p in peaks}
        schedules = self._schedules[1]
        rates = [schedules[peak] for peak in self._peaks]

        def row(step: int) -> list[float]:
            return [*(rate(step) for rate in rates), average.weight(step + 1) if average else 0.0]

        if self._on_device is None:
            return map(row, steps), schedules[setup.optim.lr]
        self._use(self._on_device.unbind())
        blocks = (steps[n : n + _STEPS_PER_UPLOAD] for n in range(0, len(steps), _STEPS_PER_UPLOAD))
        tables = (upload(torch.tensor([*map(row, block)]), setup.device) for block in blocks)
        return (each for table in tables for each in table.unbind()), schedules[setup.optim.lr]

    def _use(self, settings: Any) -> None:
        *rates, self._average_weight = settings
        for group, rate in zip(self._optimiser.param_groups, rates, strict=True):
            group["lr"] = rate

    def backward(self, loss: Tensor, is_first: bool, is_last: bool) -> None:
        for parameter in () if is_first else self._summed:
            parameter.grad = self._sums[parameter]
        self._scaler.scale(loss).backward()
        if is_last:
            return
        if self.keeps_sums:
            self._set_sums_aside()
        elif is_first:
            self._summed = []

    def _set_sums_aside(self) -> None:
        self._summed = [p for p in self._parameters.values() if p.grad is not None]
        for parameter in self._summed:
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            if self._sums.setdefault(parameter, gradient) is not gradient:
                self._sums[parameter].copy_(gradient)

    def update(
        self, settings: Settings, measures_norm: bool, closure: Callable[[], Tensor] | None
    ) -> Tensor | None:
        """Returns the gradient's norm before clipping, if that is asked for."""
        if self._on_device is None:
            self._use(settings)
        else:
            self._on_device.copy_(torch.as_tensor(settings))
        norm = self._clip(measures_norm)
        if closure:
            self._optimiser.step(partial(self._closure, closure))
        else:
            self._scaler.step(self._optimiser)
            self._scaler.update()
        self._forget_gradients()
        if self._average:
            self._average.update(self._average_weight)
        return norm if measures_norm else None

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

    def swap_average(self) -> None:
        """Between epochs, the model holds the average of its weights."""
        if self._average:
            self._average.swap()

    def abandon_step(self) -> None:
        """After one that was cut short by an error."""
        self._forget_gradients()
        if self._scaler.is_enabled() and self._scaler._scale is not None:
            self._scaler.update(self._scaler.get_scale())  # It forgets that it has unscaled.
            for name in ("grad_scale", "found_inf"):
                vars(self._optimiser).pop(name, None)

    def changing(self) -> list[Any]:
        """All that a step may change, apart from the model."""
        scaler = [vars(self._scaler).get(name) for name in ("_scale", "_growth_tracker")]
        average = self._average.other if self._average else []
        return [self._optimiser, scaler, average, list(self._sums.values())]

    def state_dict(self) -> Tensors:
        held = self._scaler.state_dict()
        scaler = {f"scaler/{n}": torch.tensor(held[n]) for n in _SCALER_STATE if n in held}
        average = self._average.state() if self._average else {}
        return self._setup.optim.state_of(self._optimiser, self._parameters) | scaler | average

    def load_state_dict(self, state: Tensors | None) -> None:
        """Without one, only the average begins again, from what the model holds."""
        if state is not None:
            self._setup.optim.restore(self._optimiser, self._parameters, state)
            saved = {n: state[k].item() for n in _SCALER_STATE if (k := f"scaler/{n}") in state}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)
        if self._average:
            self._average.restore(state or {})
