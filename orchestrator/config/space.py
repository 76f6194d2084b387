"""A search space, and the configs that its points stand for."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from orchestrator.config.parameters import set_value, value_at
from orchestrator.errors import BadInput
from orchestrator.schema import Config
from orchestrator.trees import ABSENT, Tree, as_text, copied

MAX_GRID_POINTS = 100_000
_MANY_POINTS = 4096
# Dotted key to value. A conditional key is absent where its condition fails.
Point: TypeAlias = dict[str, Any]


def label(params: Point) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={as_text(value)}"
        for key, value in params.items()
    )


def point_key(params: Point) -> str:
    """Equal for equal points, which cannot be hashed."""
    return repr(sorted(params.items()))


class Dimension(Config):
    key: str
    choices: list[Any] | None = None
    # Neighbouring choices are alike, as those of range() are.
    ordered: bool = False
    low: float = 0.0
    high: float = 0.0
    log: bool = False
    integer: bool = False
    is_group: bool = False
    when: dict[str, list[Any]] = {}

    @property
    def selects_files(self) -> bool:
        """Each value has a composed config of its own."""
        return self.is_group or self.key == "reload"

    def describe(self) -> str:
        """In Hydra's grammar."""
        if self.choices is not None:
            text = f"choice({', '.join(map(as_text, self.choices))})"
        else:
            text = f"interval({self.low:g}, {self.high:g})"
            text = f"int({text})" if self.integer else text
            text = f"tag(log, {text})" if self.log else text
        return f"{text} when {as_text(self.when)}" if self.when else text

    def values(self) -> list[Any] | None:
        """All of them, if they can be listed."""
        if self.integer and self.high - self.low < MAX_GRID_POINTS:
            return list(range(int(self.low), int(self.high) + 1))
        return self.choices

    def extremes(self) -> list[Any]:
        return self.choices or [self.clipped(self.low), self.clipped(self.high)]

    def sample(self, rng: random.Random) -> Any:
        if self.choices is not None and self.log:  # An interval that is rounded to its choices.
            drawn = math.exp(rng.uniform(*self._ends))
            return min(self.choices, key=lambda choice: abs(choice - drawn))
        if self.choices is not None:
            return self.choices[int(rng.random() * len(self.choices))]
        low, high = self._ends
        return self._unwarped(rng.uniform(low, high))

    def position(self, value: float) -> float:
        """Of a number in an interval: from 0 at its start to 1 at its end, on its own scale."""
        low, high = self._ends
        return ((math.log(max(value, 1e-300)) if self.log else value) - low) / (high - low)

    def at(self, position: float) -> float:
        low, high = self._ends
        return self._unwarped(low + position * (high - low))

    @property
    def _ends(self) -> tuple[float, float]:
        """The first and the last whole number get as large a share as the others."""
        low, high = self.low - 0.499 * self.integer, self.high + 0.499 * self.integer
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def _unwarped(self, value: float) -> float:
        return self.clipped(math.exp(value) if self.log else value)

    def holds(self, value: Any) -> bool:
        if self.choices is not None:
            return value in self.choices
        return type(value) in (int, float) and value == self.clipped(value)

    def clipped(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        return round(value) if self.integer else value


class Variant(Config):
    choices: Point
    tree: Tree


class Template(Config):
    """The unresolved config for each combination of swept config groups."""

    variants: list[Variant]
    # Where the command was typed.
    directory: str
    # The point that trains what the user had before the sweep.
    baseline: Point | None = None


@dataclass(frozen=True)
class Space:
    # Conditions refer only to dimensions before them.
    dimensions: list[Dimension]
    template: Template

    @property
    def finite(self) -> bool:
        return all(dimension.values() is not None for dimension in self.dimensions)

    def count(self, most: int | None) -> int:
        """How many points a sweep of it trains, as far as that matters for sharing out machines."""
        most = min(most or _MANY_POINTS, _MANY_POINTS)
        return sum(1 for _ in islice(self.points(), most)) if self.finite else most

    def tree(self, point: Point) -> Tree:
        """The point's config, with its interpolations still to be resolved."""
        tree = copied(self._variant(point))
        for dimension in self.dimensions:
            if dimension.key in point and not dimension.selects_files:
                set_value(tree, dimension.key, point[dimension.key])
        return tree

    def draw(self, choose: Callable[[Dimension], Any]) -> Point:
        point: Point = {}
        for dimension in self.dimensions:
            if self._applies(dimension, point):
                point[dimension.key] = choose(dimension)
        return point

    def sample(self, rng: random.Random) -> Point:
        return self.draw(lambda dimension: dimension.sample(rng))

    def completed(self, given: Point, seed: int) -> Point:
        """Without the keys whose condition fails, and with a drawn value for each that it lacks."""
        rng = random.Random(seed)
        return self.draw(lambda d: given[d.key] if d.key in given else d.sample(rng))

    def grid(self) -> list[Point]:
        """Every point, with the last key changing fastest, as in Hydra."""
        if endless := [d.key for d in self.dimensions if d.values() is None]:
            raise BadInput(
                f"{endless[0]}: an interval has no grid. List its values, or use "
                "sweep.search=random or tpe."
            )
        points = list(islice(self.points(), MAX_GRID_POINTS + 1))
        if len(points) > MAX_GRID_POINTS:
            raise BadInput(
                f"The grid has more than {MAX_GRID_POINTS:,} points. Shrink it, or sample it with "
                "sweep.search=random sweep.trials=N."
            )
        return points

    def points(self, point: Point | None = None, depth: int = 0) -> Iterator[Point]:
        """The grid of a finite space, lazily."""
        point = point or {}
        if depth == len(self.dimensions):
            yield point
        elif self._applies(dimension := self.dimensions[depth], point):
            for value in dimension.values() or ():
                yield from self.points({**point, dimension.key: value}, depth + 1)
        else:
            yield from self.points(point, depth + 1)

    def probes(self, samples: int = 32) -> Iterator[Point]:
        """Points that are likely to show a fault: each extreme value, corners, and a sample."""
        rng = random.Random(0)
        for pinned in self.dimensions:
            for value in pinned.extremes()[:100]:

                def choose(d: Dimension, key: str = pinned.key, value: Any = value) -> Any:
                    return value if d.key == key else rng.choice(d.extremes())

                yield self.draw(choose)
        for _ in range(samples):
            yield self.draw(lambda dimension: rng.choice(dimension.extremes()))
            yield self.sample(rng)

    def _variant(self, point: Point) -> Tree:
        keys = [d.key for d in self.dimensions if d.selects_files and d.key in point]
        fitting = [
            v for v in self.template.variants if all(v.choices.get(k) == point[k] for k in keys)
        ]
        return min(fitting, key=lambda variant: len(variant.choices)).tree

    def _applies(self, dimension: Dimension, point: Point) -> bool:
        for key, allowed in dimension.when.items():
            value = point[key] if key in point else value_at(self.tree(point), key)
            if value is ABSENT and all(key != d.key for d in self.dimensions):
                raise BadInput(f"sweep.space.{dimension.key}: `when` names no known key: {key}.")
            if (value.get("name") if isinstance(value, dict) else value) not in allowed:
                return False
        return True


def conditions_last(dimensions: list[Dimension]) -> list[Dimension]:
    """The order in which each condition can be decided."""
    ordered: list[Dimension] = []
    waiting = sorted(dimensions, key=lambda dimension: bool(dimension.when))
    while waiting:
        undecided = {dimension.key for dimension in waiting}
        ready = next((d for d in waiting if not undecided & d.when.keys()), None)
        if ready is None:
            raise BadInput(f"sweep.space: the conditions of {sorted(undecided)} form a circle.")
        ordered.append(ready)
        waiting.remove(ready)
    return ordered
