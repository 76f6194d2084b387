"""Drawn values get few digits, so that a table can show them whole."""

import math
from collections.abc import Callable

from orchestrator.config.space import Dimension, Point, Space
from orchestrator.config.sweep import ALL_DIGITS, SweepConfig


def shortened(
    point: Point, space: Space, settings: SweepConfig, is_new: Callable[[Point], bool]
) -> Point:
    """With more digits where it would repeat a point. A user's searcher gets what it asked for."""
    if settings.digits is None or isinstance(settings.search, dict):
        return point
    drawn = [d for d in space.dimensions if d.key in point and d.choices is None and not d.integer]
    for digits in range(settings.digits, ALL_DIGITS) if drawn else ():
        if is_new(short := point | {d.key: _rounded(point[d.key], d, digits) for d in drawn}):
            return short
    return point


def _rounded(value: float, dimension: Dimension, digits: int) -> float:
    """The digits that a narrow interval's values all share do not count."""
    if not (scale := min(abs(value), dimension.high - dimension.low)):
        return value
    return dimension.clipped(round(value, digits - 1 - math.floor(math.log10(scale))))
