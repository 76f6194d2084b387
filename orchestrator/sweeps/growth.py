"""A study that grows: a resume changes its space, and the summary says when it should."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

from orchestrator.config.parameters import value_at
from orchestrator.config.space import Dimension, Point, Space, conditions_last
from orchestrator.config.sweep import SPENDING_KEYS, SweepConfig
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.sweeps.analysis.ranking import RankedConfig
from orchestrator.trees import ABSENT, TARGET

# The share of an interval, on its own scale, that counts as each of its edges.
_EDGE = 0.1


def grown(space: Space, changed: list[Dimension]) -> Space:
    """Each takes the place of the dimension with its key, and keeps that one's condition."""
    by_key = {dimension.key: dimension for dimension in space.dimensions}
    for dimension in changed:
        if TARGET in repr(dimension):
            raise BadInput(
                f"{dimension.key}: a resume goes on with the code that the sweep began with. Start "
                "a new sweep, and let it learn from this one with sweep.warm_start=SWEEP."
            )
        before = by_key.get(dimension.key)
        by_key[dimension.key] = dimension.model_copy(update={"when": before.when if before else {}})
        if dimension.selects_files:
            require_composed(space, dimension.key, dimension.extremes())
    return Space(conditions_last(list(by_key.values())), space.template)


def require_composed(space: Space, key: str, values: list[Any]) -> None:
    known = [variant.choices[key] for variant in space.template.variants if key in variant.choices]
    if others := [value for value in values if value not in known]:
        raise BadInput(
            f"{key}={others[0]} needs config files that the sweep did not read when it began. "
            f"Start a sweep that has it among the values of {key}; sweep.warm_start=SWEEP lets "
            "that one learn from an earlier one, and take over its trials."
        )


def with_added_keys(trial: StoredRun, space: Space) -> Point:
    """Its swept values, and those that its config had for the space's other keys."""
    params = dict(trial.info.params)
    for dimension in space.dimensions if trial.record.data_fingerprint else ():
        if dimension.key not in params and not dimension.when:
            value = value_at(trial.record.config, dimension.key)
            value = value.get("name") if dimension.is_group and isinstance(value, dict) else value
            if value is not ABSENT:
                params[dimension.key] = value
    return params


def edge_advice(
    leaderboard: list[RankedConfig], dimensions: list[Dimension], settings: SweepConfig, resume: str
) -> Iterator[str]:
    """Names the ranges at whose edge the winner lies, and the command that widens them."""
    if len(leaderboard) < 2 or not leaderboard[0].can_win:
        return
    best, edges, words = leaderboard[0].trials[0].params, [], []
    for dimension in dimensions:
        wider = dimension.key != "seed" and _widened(dimension, best.get(dimension.key))
        if wider and not _was_tried_beyond(dimension, best[dimension.key], leaderboard):
            edges.append(f"{dimension.key}={best[dimension.key]:.4g}")
            words.append(shlex.quote(f"{dimension.key}={wider.describe().replace(' ', '')}"))
    for key in SPENDING_KEYS:
        if limit := getattr(settings, key):
            words.append(f"sweep.{key}={math.ceil(1.5 * limit)}")
    if edges:
        yield (
            f"The winner lies at the edge of its range ({', '.join(edges)}), so a better value may "
            f"lie beyond it. To search on: {resume} {' '.join(words)}"
        )


def _was_tried_beyond(dimension: Dimension, best: float, leaderboard: list[RankedConfig]) -> bool:
    """A resume may have narrowed the range."""
    low, high = min(values := dimension.extremes()), max(values)
    tried: list[Any] = [ranked.trials[0].params.get(dimension.key) for ranked in leaderboard]
    numbers = [value for value in tried if type(value) in (int, float)]
    return bool(max(numbers) > high if high - best < best - low else min(numbers) < low)


def _widened(dimension: Dimension, best: Any) -> Dimension | None:
    values = dimension.extremes()
    if not dimension.holds(best) or any(type(value) not in (int, float) for value in values):
        return None
    values = sorted(set(values))
    if len(values) < 2:
        return None
    if dimension.choices:
        if best not in (values[0], values[-1]):
            return None
        upward = best == values[-1]
        even = len(values) > 2 and math.isclose(values[1] - values[0], values[-1] - values[-2])
        inner = values[-2] if upward else values[1]
        end = _beyond(best, inner, values[0] > 0 and not even)
        update = {"choices": sorted([*values, end or 0]), "when": {}}
        return None if end is None else dimension.model_copy(update=update)
    position = dimension.position(best)
    if _EDGE < position < 1 - _EDGE:
        return None
    side, edge = ("high", values[1]) if position > 0.5 else ("low", values[0])
    end = _beyond(edge, dimension.at(0.5), dimension.log)
    return None if end is None else dimension.model_copy(update={side: end, "when": {}})


def _beyond(edge: float, inner: float, by_factor: bool) -> float | None:
    """As far outside the edge as `inner` is inside, up to tenfold.

    It never goes past 0, nor a share past 1.
    """
    if edge == inner or edge == 0:
        return None
    end = edge * min(max(edge / inner, 0.1), 10) if by_factor else 2 * edge - inner
    if end * edge <= 0:
        end = edge / 2
    if isinstance(edge, int):
        return None if round(end) in (0, edge) else round(end)
    if edge == 1 < end and not by_factor:
        return None
    if 0.5 <= edge < 1 <= end:
        return round((1 + edge) / 2, 10)
    roundings = (float(f"{end:.{digits}g}") for digits in range(2, 18))
    return next((near for near in roundings if abs(near - end) < abs(end - edge) / 2), end)
