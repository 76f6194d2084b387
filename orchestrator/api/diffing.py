"""`diff`: how two stored models differ in config and weights."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.surgery.comparison import Difference, compare_weights
from orchestrator.surgery.examples import example_input
from orchestrator.trainables.builtin.build import load_network
from orchestrator.trees import ABSENT


@dataclass(frozen=True)
class Diff:
    # The keys that differ, each with its value in the models "a" and "b" that have it.
    config: dict[str, dict[str, Any]]
    weights: list[Difference]


def diff_models(
    a: Checkpoint, b: Checkpoint, skip_bn: bool = False, ignore_signs: bool = False
) -> Diff:
    config = dict(_differences(a.manifest.config, b.manifest.config, ""))
    first, second = load_network(a), load_network(b)
    example = (example_input(second, 2),) if ignore_signs else None
    return Diff(config, compare_weights(first.module, second.module, skip_bn, example))


def _differences(a: Any, b: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(a, list) and isinstance(b, list) and any(isinstance(x, dict | list) for x in a):
        a, b = (dict(enumerate(a)), dict(enumerate(b))) if len(a) == len(b) else _unmatched(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        for part in a | b:
            inner = f"{key}.{part}".lstrip(".")
            yield from _differences(a.get(part, ABSENT), b.get(part, ABSENT), inner)
    elif a != b:
        yield key, {side: value for side, value in (("a", a), ("b", b)) if value is not ABSENT}


def _unmatched(a: list[Any], b: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
    """One layer more is one difference, though it moves every layer after it."""
    texts = [[json.dumps(item, sort_keys=True) for item in side] for side in (a, b)]
    left, right = dict(enumerate(a)), dict(enumerate(b))
    for first, second, size in SequenceMatcher(
        None, texts[0], texts[1], False
    ).get_matching_blocks():
        for step in range(size):
            del left[first + step], right[second + step]
    return left, right
