"""Which swept keys move the score by more than chance would, and by how much.

Keys are taken one at a time. The next is the one that explains most of what those before it left
unexplained, and it is taken only if it does better than it does on shuffled scores.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.space import Point
from orchestrator.trees import as_text

Array: TypeAlias = NDArray[np.float64]

# The chance that any key is named in a sweep of pure noise.
_FALSE_ALARMS = 0.05
_FEWEST_SCORES, _ENOUGH_SCORES = 6, 30
_SHUFFLES = 1999
_SMALLEST_SHARE = 0.01
_MOST_CONFIGURATIONS = 1000
_MOST_LEVELS = 5


def parameter_importance(
    points: Sequence[Point],
    scores: Sequence[float],
    keys: Sequence[str],
    repeats: Sequence[Hashable] = (),
) -> dict[str, float]:
    """Each key's share of the scores' variance, for the keys that beat chance.

    Higher scores are better, and that of a trial which diverged is -inf. Where the scores are
    those of single trials, `repeats` has each one's seed and fold, whose own effect is set aside.
    """
    if len(points) < _FEWEST_SCORES or not np.isfinite(scores).any():
        return {}
    rng = np.random.default_rng(0)
    taken = rng.permutation(len(points))[:_MOST_CONFIGURATIONS]
    left = _tamed(np.array(scores)[taken])
    if np.ptp(left) == 0:
        return {}
    blocks = _features([repr(repeats[i]) if repeats else "" for i in taken])
    explained = _new_directions(blocks, np.zeros((len(left), 0)))
    left = (left - left.mean()) / np.ptp(left)
    left -= explained @ (explained.T @ left)
    if (total := left @ left) < 1e-18:
        return {}
    features = {key: _features([points[i].get(key) for i in taken]) for key in keys}
    shares: dict[str, float] = {}
    while features and left @ left > _SMALLEST_SHARE * total:
        shuffled = rng.permuted(np.tile(left, (_SHUFFLES, 1)), axis=1)
        shuffled -= shuffled @ explained @ explained.T
        bases = {key: _new_directions(columns, explained) for key, columns in features.items()}
        tests = {key: _test(left, shuffled, basis) for key, basis in bases.items()}
        key = min(tests, key=lambda key: (tests[key][0], -tests[key][1]))
        chance, gain = tests[key]
        if chance > _FALSE_ALARMS / len(features) or gain < _SMALLEST_SHARE * total:
            break
        shares[key] = float(gain / total)
        left = left - bases[key] @ (bases[key].T @ left)
        explained = np.hstack([explained, bases[key]])
        del features[key]
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def is_full_grid(points: Sequence[Point], keys: Sequence[str]) -> bool:
    """Then no key can stand in for another, and each trial is evidence of its own."""
    return len(points) == math.prod(len({as_text(p.get(key)) for p in points}) for key in keys)


def too_few_for(points: Sequence[Point], keys: Sequence[str]) -> list[str]:
    """The keys that would not be named even if they alone decided the scores."""
    if len(points) < _FEWEST_SCORES:
        return list(keys)
    rng, hopeless = np.random.default_rng(0), []
    for key in keys if len(points) < _ENOUGH_SCORES else ():
        columns = _features([point.get(key) for point in points])
        scores = columns @ rng.normal(size=columns.shape[1])
        if key not in parameter_importance(points, scores.tolist(), keys):
            hopeless.append(key)
    return hopeless


def _tamed(scores: Array) -> Array:
    """A trial that blew up counts as very bad and no more, or it alone would be the variance."""
    finite = scores[np.isfinite(scores)]
    middle, best = np.median(finite), finite.max()
    floor = middle - 3 * (best - middle) if best > middle else finite.min()
    floor = max(floor, finite.min())
    return scores.clip(min=floor if floor < best else best - max(abs(best), 1))


def _features(values: list[Any]) -> Array:
    """A column for each value or, for many numbers, a low polynomial of their order."""
    is_number = np.array([type(value) in (int, float) for value in values])
    numbers = [value for value in values if type(value) in (int, float)]
    many = len(set(numbers)) > _MOST_LEVELS
    labels = ["" if many and n else as_text(v) for v, n in zip(values, is_number, strict=True)]
    levels = np.unique(labels, return_inverse=True)[1]
    columns = np.eye(levels.max() + 1)[levels]
    if not many:
        return columns
    order = np.unique(numbers, return_inverse=True)[1]
    degree = 2 if len(numbers) < 16 else 3 if len(numbers) < 60 else 5
    powers = np.zeros((len(values), degree))
    powers[is_number] = np.vander(2 * order / order.max() - 1, degree + 1)[:, :-1]
    return np.hstack([columns, powers])


def _new_directions(columns: Array, explained: Array) -> Array:
    """An orthonormal basis of what `columns` can explain and `explained` cannot."""
    rest = columns - explained @ (explained.T @ columns)
    vectors, sizes, _ = np.linalg.svd(rest, full_matrices=False)
    return np.asarray(vectors[:, sizes > 1e-8])


def _test(left: Array, shuffled: Array, basis: Array) -> tuple[float, float]:
    """How often shuffled scores are explained as well, and what is explained beyond their mean."""
    size = left @ left
    found = np.square(left @ basis).sum() / size
    by_chance = np.square(shuffled @ basis).sum(1) / (np.square(shuffled).sum(1) + 1e-12 * size)
    chance = (1 + np.count_nonzero(by_chance >= found - 1e-9)) / (1 + len(shuffled))
    usual = by_chance.mean()
    return float(chance), float(size * (found - usual) / max(1 - usual, 1e-9))
