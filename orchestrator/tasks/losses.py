"""Losses whose divisor is known, so that the means of batches add up to the mean of all."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.own.examples import IGNORED
from orchestrator.errors import BadInput

_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss)
_OVER_VALUES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether one has the other's axes, but for those of size 1 and neighbours that are merged."""
    one, other = ({1, *itertools.accumulate(t.shape, operator.mul)} for t in (first, second))
    return first.numel() == second.numel() and (one <= other or other <= one)


def shaped_like(targets: Tensor, outputs: Tensor) -> Tensor:
    """Broadcasting or reshaping any others would compare values that do not belong together."""
    if targets.shape == outputs.shape:
        return targets
    if not same_order(targets, outputs):
        raise BadInput(
            f"task: for a batch, the model's output is {list(outputs.shape)} and the target is "
            f"{list(targets.shape)}. Give both the same axes in the same order, or relate them in "
            "a task.loss of your own."
        )
    return targets.reshape(outputs.shape)


@dataclass(frozen=True)
class ValueLoss:
    """A mean over every value of the target."""

    function: Callable[[Tensor, Tensor], Tensor]

    def divisor(self, targets: Tensor) -> Tensor | int:
        return targets.numel()

    def __call__(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.function(scores, shaped_like(targets, scores))


@dataclass(frozen=True)
class ClassLoss(ValueLoss):
    """A mean over the weights of the targets that count. Without any such target, it is 0."""

    weight: Tensor | None = None
    ignored: int = IGNORED

    def divisor(self, targets: Tensor) -> Tensor | int:
        if targets.is_floating_point():  # Probabilities, with the classes on axis 1.
            return targets[:, 0].numel()
        counts = targets != self.ignored
        return (counts if self.weight is None else self.weight[targets * counts] * counts).sum()

    def __call__(self, scores: Tensor, targets: Tensor) -> Tensor:
        counts = torch.as_tensor(self.divisor(targets) > 0, device=scores.device)
        if self.weight is not None:  # Or else the gradient of 0/0 would reach the model.
            scores = scores.where(counts, scores.detach())
        return self.function(scores, targets).where(counts, 0)


def recognised(loss: Any) -> ValueLoss | None:
    """One of PyTorch's usual means, as a module or as a function with its keywords."""
    if isinstance(loss, functools.partial):
        kind, options = loss.func, loss.keywords
    else:
        kind, options = type(loss), {**getattr(loss, "__dict__", {})}
        options["weight"] = getattr(loss, "weight", None)
    if options.get("reduction", "mean") != "mean" or {"reduce", "size_average"} & options.keys():
        return None
    if kind in _OVER_CLASSES:
        return ClassLoss(loss, options.get("weight"), options.get("ignore_index", IGNORED))
    by_weights = kind in (F.mse_loss, F.l1_loss) and options.get("weight") is not None
    return ValueLoss(loss) if kind in _OVER_VALUES and not by_weights else None


def counted_targets(inputs: Any, targets: Tensor) -> Tensor | int:
    """What a model's own loss is taken to divide by, as those of `transformers` do."""
    if targets.is_floating_point():
        return targets.numel()
    counts = targets != IGNORED
    tokens = inputs if isinstance(inputs, list) else [inputs]
    tokens = [part for part in tokens if part.shape == targets.shape and targets.dim() == 2]
    if not tokens:
        return counts.sum()
    # Targets that repeat the input are shifted inside the model, which drops the first of each row.
    repeats = torch.stack([((part == targets) | ~counts).all() for part in tokens]).any()
    return counts.sum() - repeats * counts[:, 0].sum()
