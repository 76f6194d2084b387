"""A search space as a unit cube, for searchers that fit a model to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.space import Dimension, Point, Space

Array = NDArray[np.float64]


class Cube:
    """A position has one number for each key, and NaN where a point lacks that key."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._choices = {d.key: _in_order(d) for d in space.dimensions if d.choices is not None}
        self.size = len(space.dimensions)

    def position(self, point: Point) -> list[float]:
        return [self._coordinate(d, point) for d in self._space.dimensions]

    def _coordinate(self, dimension: Dimension, point: Point) -> float:
        value, choices = point.get(dimension.key, ...), self._choices.get(dimension.key)
        if choices is not None:
            return (choices.index(value) + 0.5) / len(choices) if value in choices else np.nan
        if type(value) not in (int, float) or dimension.low == dimension.high:
            return np.nan
        return dimension.position(value)

    def point(self, position: Array) -> Point:
        at = dict(zip((d.key for d in self._space.dimensions), position.tolist(), strict=True))

        def choose(dimension: Dimension) -> Any:
            if (choices := self._choices.get(dimension.key)) is None:
                return dimension.at(at[dimension.key])
            return choices[min(int(at[dimension.key] * len(choices)), len(choices) - 1)]

        return self._space.draw(choose)

    def features(self, positions: Array) -> Array:
        """Choices that have no order are all equally far apart."""
        columns = []
        for dimension, column in zip(self._space.dimensions, positions.T, strict=True):
            if (choices := dimension.choices) and len(choices) > 2 and not _has_order(dimension):
                index = np.minimum(np.floor(column * len(choices)), len(choices) - 1)
                columns += [0.5 * (index == number) for number in range(len(choices))]
            else:
                columns.append(np.where(np.isnan(column), 0.5, column))
        return np.stack(columns, 1)


def reflected(positions: Array) -> Array:
    """Into the cube. Clipping would pile them up on its edges."""
    return np.asarray(1 - abs(1 - abs(positions).clip(0, 2)))


def _has_order(dimension: Dimension) -> bool:
    return dimension.ordered or all(type(c) in (int, float) for c in dimension.choices or ())


def _in_order(dimension: Dimension) -> list[Any]:
    choices = dimension.choices or []
    return sorted(choices) if _has_order(dimension) and not dimension.ordered else choices
