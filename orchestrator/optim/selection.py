"""Picks a model's weights by name: `3`, `backbone`, `*.bias`."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator
from torch import Tensor, nn

from orchestrator.errors import BadInput
from orchestrator.schema import Text

Patterns = Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern matches a name, or a module that the name lies in."""
    bare = (pattern.removeprefix("model.layers.") for pattern in patterns)
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in bare)


def any_matches(names: Iterable[str], patterns: Collection[str]) -> bool:
    return any(matches(name, patterns) for name in names)


def names_by_tensor(named: Iterable[tuple[str, Tensor]]) -> dict[Tensor, list[str]]:
    """A tied weight has several names, and answers to each."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in named:
        names.setdefault(tensor, []).append(name)
    return names


def trained_weights(model: nn.Module, trainable: list[str], freeze: list[str]) -> set[Tensor]:
    """Those that `trainable` names, or else those that the model trains, less `freeze`."""
    return {
        weight
        for weight, names in names_by_tensor(model.named_parameters(remove_duplicate=False)).items()
        if (any_matches(names, trainable) if trainable else weight.requires_grad)
        and weight.is_floating_point() | weight.is_complex()
        and not any_matches(names, freeze)
    }


def choose_trained(model: nn.Module, trainable: list[str], freeze: list[str]) -> list[nn.Module]:
    """Freezes all other weights. Returns the modules whose running statistics are frozen too."""
    trained = trained_weights(model, trainable, freeze)
    for weight in model.parameters():
        weight.requires_grad_(weight in trained)
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if getattr(module, "track_running_stats", False):
            names.setdefault(module, []).append(f"{name}.running_mean")
    return [
        module
        for module, own in names.items()
        if any_matches(own, freeze) or (trainable and not any_matches(own, trainable))
    ]


def require_matches(names: Collection[str], patterns: list[str], key: str) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise BadInput(f"{key}: '{pattern}' matches no weight. There are: {listed(names)}.")


def listed(names: Collection[str], most: int = 30) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more
