"""An exponential moving average of a model's weights."""

import torch
from torch import Tensor, nn

_PREFIX = "unaveraged/"
_STATISTICS = ("running_mean", "running_var")


class Average:
    """Between epochs the model holds the average, and this holds the weights that train."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        # Other buffers, such as the unit vectors of spectral norm, would lose their meaning.
        self._names = [name for name, p in model.named_parameters() if p.requires_grad] + [
            name for name, _ in model.named_buffers() if name.endswith(_STATISTICS)
        ]
        self.other = [tensor.clone() for tensor in self._in_model()]

    def _in_model(self) -> list[Tensor]:
        """Looked up each time, since a module may replace its buffers."""
        named = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        return [named[name].detach() for name in self._names]

    def swap(self) -> None:
        for held, other in zip(self._in_model(), self.other, strict=True):
            spare = held.clone()
            held.copy_(other)
            other.copy_(spare)

    def weight(self, step: int) -> float:
        """Of the model in step 1, 2, ... A high one at first forgets the initial weights."""
        return 1 - min(self._decay, (1 + step) / (10 + step))

    def update(self, weight: float | Tensor) -> None:
        each = [weight] * len(self.other) if isinstance(weight, Tensor) else weight
        torch._foreach_lerp_(self.other, self._in_model(), each)

    def state(self) -> dict[str, Tensor]:
        return {_PREFIX + name: t for name, t in zip(self._names, self.other, strict=True)}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Without a saved state, training starts from what the model holds."""
        for name, held, other in zip(self._names, self._in_model(), self.other, strict=True):
            other.copy_(state.get(_PREFIX + name, held))
        # A migrated checkpoint has the true values of other buffers here too.
        for name, buffer in self._model.named_buffers():
            if name not in self._names and _PREFIX + name in state:
                buffer.copy_(state[_PREFIX + name])
