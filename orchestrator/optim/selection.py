"""Picks a model's weights by name: `3`, `backbone`, `*.bias`."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator

from orchestrator.errors import BadInput
from orchestrator.schema import Text

Patterns = Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern matches a name, or a module that the name lies in."""
    bare = (pattern.removeprefix("model.layers.") for pattern in patterns)
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in bare)


def require_matches(names: Collection[str], patterns: list[str], key: str) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise BadInput(f"{key}: '{pattern}' matches no weight. There are: {listed(names)}.")


def listed(names: Collection[str], most: int = 30) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more
