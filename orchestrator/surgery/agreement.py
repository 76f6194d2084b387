"""The check that ends every operation: does the model still give the same outputs?"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import OrchestratorError

TOLERANCE = 1e-4


class OutputsDiffer(OrchestratorError):
    """An operation changed the outputs by more than its tolerance."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from tensors_in(vars(value))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def outputs_of(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    with evaluating(model):
        # A model may work in place on its input.
        return model(*copy.deepcopy(inputs))


def require_agreement(before: Any, after: Any, operation: str, tolerance: float) -> float:
    """The largest absolute difference. For outputs above 1, the tolerance is relative to them."""
    old, new = list(tensors_in(before)), list(tensors_in(after))
    if not old or [t.shape for t in old] != [t.shape for t in new]:
        raise OutputsDiffer(f"{operation} changed the shape of the outputs, or there are none.")
    largest = 0.0
    for expected, found in zip(old, new, strict=True):
        expected, found = expected.double().flatten(), found.detach().double().flatten()
        # Equal infinities, as in masked scores, agree.
        difference = float((expected - found).abs().masked_fill(expected == found, 0).max())
        limit = tolerance * max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
        if expected.isnan().any():
            raise OutputsDiffer(
                f"{operation} cannot be checked, since the model's own outputs hold NaN. "
                "Nothing was written."
            )
        if not difference <= limit:
            raise OutputsDiffer(
                f"{operation} changed the outputs by up to {difference:.3g}, and the tolerance "
                f"allows {limit:.3g}. Nothing was written."
            )
        largest = max(largest, difference)
    return largest
