"""How the weights of two networks differ, layer by layer."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from orchestrator.surgery.batch_norm import BATCH_NORMS, NORMS, Wiring, output_channels

Tensors: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Difference:
    """Of one tensor. Names and shapes are the first network's and the second's, or None."""

    names: tuple[str | None, str | None]
    shapes: tuple[tuple[int, ...] | None, tuple[int, ...] | None]
    # Both are None unless the shapes agree. `relative` is |a - b| / max(|a|, |b|), in L2 norms.
    largest: float | None = None
    relative: float | None = None


def compare_weights(
    first: nn.Module,
    second: nn.Module,
    skip_batch_norms: bool = False,
    align_signs_on: tuple[Any, ...] | None = None,
) -> list[Difference]:
    """Layers pair up in order if there are equally many, and otherwise by name.

    A channel can change sign if the batch norm after it changes sign too. Given example inputs
    for `second` as `align_signs_on`, each such channel first takes the sign nearer to `first`'s.
    """
    ours, theirs = _layers(first), _layers(second)
    if align_signs_on is not None:
        _align_signs(second, align_signs_on, theirs, ours, _pairs(first, second, True))
    rows = []
    for left, right in _pairs(first, second, skip_batch_norms):
        a, b = (side.get(name or "", {}) for side, name in ((ours, left), (theirs, right)))
        for key in a | b:
            names = (f"{left}{key}" if key in a else None, f"{right}{key}" if key in b else None)
            rows.append(_difference(names, a.get(key), b.get(key)))
    return rows


def _layers(model: nn.Module) -> dict[str, Tensors]:
    """By the layer's name with a dot after it."""
    layers: dict[str, Tensors] = {}
    for name, tensor in model.state_dict().items():
        layer, _, key = name.rpartition(".")
        if key != "num_batches_tracked":
            layers.setdefault(f"{layer}.", {})[key] = tensor
    return layers


def _pairs(first: nn.Module, second: nn.Module, skip_norms: bool) -> list[tuple[Any, Any]]:
    def names(model: nn.Module) -> list[str]:
        norms = {f"{name}." for name, part in model.named_modules() if isinstance(part, NORMS)}
        return [name for name in _layers(model) if not (skip_norms and name in norms)]

    left, right = names(first), names(second)
    if len(left) == len(right) and set(left) != set(right):
        return list(zip(left, right, strict=True))
    return [
        (name if name in left else None, name if name in right else None)
        for name in dict.fromkeys(left + right)
    ]


def _align_signs(
    model: nn.Module,
    inputs: tuple[Any, ...],
    layers: dict[str, Tensors],
    reference: dict[str, Tensors],
    pairs: list[tuple[Any, Any]],
) -> None:
    """Changes `layers`, which are `model`'s, into others that compute the same."""
    wiring, counterpart = Wiring(model, inputs), {right: left for left, right in pairs}
    names = {module: f"{name}." for name, module in model.named_modules()}
    for norm in wiring.norms:
        layer = wiring.layer_before(norm, {}, through_pools=False)
        if isinstance(layer, str) or not (isinstance(norm, BATCH_NORMS) and norm.affine):
            continue
        own, target = layers[names[layer]], reference.get(counterpart[names[layer]], {})
        if "weight" not in target or target["weight"].shape != own["weight"].shape:
            continue
        channels, products = output_channels(layer), own["weight"] * target["weight"]
        likeness = channels.flatten().bincount(products.flatten())
        signs = torch.where(likeness < 0, -1.0, 1.0)
        own["weight"] = own["weight"] * signs[channels]
        for tensors, keys in ((own, ["bias"]), (layers[names[norm]], ["weight", "running_mean"])):
            tensors.update({key: tensors[key] * signs for key in keys if key in tensors})


def _difference(names: tuple[Any, Any], a: Tensor | None, b: Tensor | None) -> Difference:
    shapes = (None if a is None else tuple(a.shape), None if b is None else tuple(b.shape))
    if a is None or b is None or a.shape != b.shape:
        return Difference(names, shapes)
    if torch.equal(a, b):
        return Difference(names, shapes, 0.0, 0.0)
    a, b = a.double(), b.double()
    relative = (a - b).norm() / torch.maximum(a.norm(), b.norm())
    return Difference(names, shapes, float((a - b).abs().max()), float(relative))
