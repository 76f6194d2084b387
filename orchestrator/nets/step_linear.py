"""A linear layer that runs at every step, as one kernel each time.

Its bias and whatever stateless term is added to it are summed beforehand, for all steps. Its
weight's gradient is one product over the whole sequence, where autograd would form a thin one at
each step and add them up.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class _WeightGradient(torch.autograd.Function):
    """Passes the offsets through. Their gradient is that of the layer's output at every step."""

    @staticmethod
    def forward(ctx: Any, offsets: Tensor, weight: Tensor, seen: list[Tensor]) -> Tensor:
        ctx.seen = seen
        return offsets.view_as(offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs = torch.cat(ctx.seen).to(gradient.dtype)
        return gradient, gradient.flatten(0, -2).T @ inputs.flatten(0, -2), None


class StepLinear:
    """Stands in for the layer during one pass. `added` has its steps and batch on one axis."""

    def __init__(self, linear: nn.Linear, steps: int, added: Tensor | None) -> None:
        self._linear, self._steps, self._added = linear, steps, added
        weight = linear.weight
        learning = torch.is_grad_enabled() and weight.requires_grad
        self._deferring = learning and not torch.compiler.is_compiling()
        self._transposed = (weight.detach() if self._deferring else weight).T
        self._offsets: Iterator[Tensor] | None = None
        self._seen: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        if self._offsets is None:
            self._offsets = iter(self._offsets_for(x).unbind())
        if self._deferring:
            self._seen.append(x.detach())
        if x.dim() == 2:
            return torch.addmm(next(self._offsets), x, self._transposed)
        return next(self._offsets) + x @ self._transposed

    def _offsets_for(self, x: Tensor) -> Tensor:
        weight, bias = self._linear.weight, self._linear.bias
        shape = (self._steps, *x.shape[:-1], len(weight))
        if self._added is None:
            offsets = (weight.new_zeros(()) if bias is None else bias).expand(shape)
        else:
            offsets = (self._added if bias is None else self._added + bias).reshape(shape)
        if self._deferring:
            offsets = _WeightGradient.apply(offsets, weight, self._seen)  # type: ignore[no-untyped-call]
        return offsets
