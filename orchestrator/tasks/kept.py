"""Outputs and targets that are kept, so that the user's function sees all of them at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.own.examples import IGNORED
from orchestrator.tasks.devices import mapped, moved, tensors_in
from orchestrator.tasks.task import MeanLoss


class Seen(NamedTuple):
    """What the model gave for some examples, and what it should have."""

    output: Any
    expected: Any
    examples: int

    @property
    def megabytes(self) -> float:
        return sum(tensor.nbytes for tensor in tensors_in(self)) / 1e6

    def copy_to(self, device: torch.device) -> "Seen":
        """With full precision, and without objects such as a cache of attention keys."""

        def copied(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, int | float | str) else None
            half = leaf.dtype in (torch.float16, torch.bfloat16)
            return leaf.detach().to(device, torch.float32 if half else leaf.dtype, copy=True)

        seen: Seen = mapped(copied, self)
        return seen


def joined(parts: Sequence[Seen], padding: float | None = None) -> Seen:
    """As one batch. Shorter targets are filled up with `padding`, and shorter outputs with 0."""
    if len(parts) == 1:
        return parts[0]
    counts = [part.examples for part in parts]

    def join(trees: list[Any], fill: Callable[[Tensor], float]) -> Any:
        # The last decides the containers' types, which a checkpoint may have lost for the first.
        return mapped(lambda _, *leaves: _joined(leaves, counts, fill), trees[-1], *trees)

    def no_target(target: Tensor) -> float:
        return padding if padding is not None else 0 if target.is_floating_point() else IGNORED

    outputs, expected = [part.output for part in parts], [part.expected for part in parts]
    return Seen(join(outputs, lambda _: 0), join(expected, no_target), sum(counts))


def _joined(leaves: Sequence[Any], counts: list[int], fill: Callable[[Tensor], float]) -> Any:
    first, pairs = leaves[0], list(zip(leaves, counts, strict=True))
    if not isinstance(first, Tensor):
        return first
    by_example = all(leaf.shape[:1] == (count,) for leaf, count in pairs)
    # One number, such as a penalty, or one tensor for all examples, such as a weight.
    if not by_example and (not first.dim() or all(torch.equal(first, leaf) for leaf in leaves)):
        if not first.is_floating_point():
            return first
        return sum(leaf * (count / sum(counts)) for leaf, count in pairs)
    longest = [max(sizes) for sizes in zip(*(leaf.shape[1:] for leaf in leaves), strict=True)]

    def padded(leaf: Tensor) -> Tensor:
        missing = [full - size for full, size in zip(longest, leaf.shape[1:], strict=True)]
        ends = [end for count in reversed(missing) for end in (0, count)]
        return F.pad(leaf, ends, value=fill(leaf)) if any(missing) else leaf

    return torch.cat([padded(leaf) for leaf in leaves])


class Kept:
    """On the host."""

    def __init__(
        self,
        measures: dict[str, Callable[[Seen], Tensor]],
        padding: float | None,
        device: torch.device,
    ) -> None:
        self._measures, self._padding, self._device = measures, padding, device
        self._parts: list[Seen] = []
        self.megabytes = 0.0
        self._means = {name: MeanLoss() for name in measures}

    def add(self, seen: Seen) -> None:
        self._parts.append(seen.copy_to(torch.device("cpu")))
        self.megabytes += self._parts[-1].megabytes

    def result(self) -> dict[str, float]:
        self._measure()
        return {name: mean.value() for name, mean in self._means.items()}

    def state(self) -> dict[str, Any]:
        means = {name: mean.totals() for name, mean in self._means.items()}
        return {
            "means": means,
            "parts": [joined(self._parts, self._padding)] if self._parts else [],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, totals in state["means"].items():
            self._means[name].merge(totals)
        for part in state.get("parts", ()):
            self.add(Seen(*part))

    @torch.no_grad()
    def _measure(self) -> None:
        if self._parts:
            whole = moved(joined(self._parts, self._padding), self._device)
            self._parts, self.megabytes = [], 0.0
            for name, measure in self._measures.items():
                # Each gets a copy, since a function may change its arguments in place.
                own = whole.copy_to(self._device) if len(self._measures) > 1 else whole
                self._means[name].add(measure(own), whole.examples)
