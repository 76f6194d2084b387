"""What a module may return beside its scores: other heads, features, or its own loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from orchestrator.errors import BadInput


def part_named(output: Any, name: str) -> Any:
    """`output.name` or `output[name]`, or else None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def scores_of(output: Any) -> Tensor:
    """Its `logits`, or else the first of its tensors that is more than one number."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := part_named(output, "logits"), Tensor):
        return logits
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    for part in output if isinstance(output, list | tuple) else named.values():
        if isinstance(part, list | tuple) and part:
            return scores_of(part)
        if isinstance(part, Tensor) and part.dim():
            return part
    raise BadInput(
        f"model: it returned a {type(output).__name__} that holds no scores. Return a tensor, a "
        "tuple of tensors, or something with `logits`."
    )
