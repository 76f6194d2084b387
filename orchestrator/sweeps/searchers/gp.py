"""`sweep.search=gp`: a Gaussian process on the configurations' ranks.

Ranks make a diverged trial merely the worst, and let trials that stopped at different epochs and
sweeps on other data inform one model.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.config.space import Point
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.cube import Array, Cube, reflected
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, Searcher, places
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.standings import best_and_latest

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

    from orchestrator.sweeps.gaussian_process import Posterior

# How many results there must be before the model is asked.
START = 8
# How many deviations of optimism a candidate gets.
_OPTIMISM = 1.0
# Candidates are drawn from the whole cube, and around the leaders at this distance.
_WIDE, _LOCAL, NEAR = 300, 200, 0.15
# How much of the earlier sweeps' ranking is expected to hold in this one.
_TRUST = 0.7
# Of a longer history it sees the best and the latest, so that each proposal costs the same.
_BEST, _LATEST = 60, 140
# The kernel is fitted again whenever the results have grown by this factor.
_REFIT = 1.3
_SHORTLIST = 12
# With so many results outstanding one fit is as good as the next, and serves several proposals.
_CROWD, _PROPOSALS_PER_FIT = 128, 4


def normal_scores(known: Sequence[Observation]) -> Array:
    """From each one's rank among all that trained as long.

    Under halving those others were the leaders, so this is also about its rank among all.
    """
    from scipy.special import ndtri

    judged_at = np.array([0 if seen.broken else seen.reached for seen in known])
    ranks = np.empty(len(known))
    for epoch in np.unique(judged_at).tolist():
        field = np.flatnonzero(judged_at >= epoch)
        until = None if epoch in (0, math.inf) else int(epoch)
        # Those that got further are ranked again.
        ranks[field] = _middle_places([known[index] for index in field.tolist()], until)
    return np.asarray(-ndtri((ranks + 0.5) / len(known)))


def _middle_places(observations: Sequence[Observation], epoch: int | None) -> Array:
    """Equals share the middle of their places."""
    found = places([seen.result(epoch) for seen in observations])
    return np.asarray(found + (np.bincount(found)[found] - 1) / 2)


@cache
def _thread_pools() -> "ThreadpoolController":
    """Looking for them takes longer than a proposal."""
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@SEARCHERS.register("gp")
class Gp(Searcher):
    def __init__(self) -> None:
        # These only spare work: outside a crowd, a proposal depends on nothing but the search.
        self._positions: dict[Observation, list[float]] = {}
        self._earlier: list[Posterior] | None = None
        self._spares: list[Point] = []

    def propose(self, search: Search) -> Iterator[Point]:
        while self._spares:
            yield self._spares.pop(0)
        known = (seen for seen in search.observations if seen.has_result)
        oldest = list(islice(known, _BEST + _LATEST))
        if search.space.dimensions and (search.earlier or len(oldest) >= START):
            shortlist = self._shortlist(search, oldest)
            if sum(not seen.has_result for seen in search.observations[-2 * _CROWD :]) >= _CROWD:
                self._spares = shortlist[1:_PROPOSALS_PER_FIT]
            yield from shortlist
        yield from Random().propose(search)

    def _shortlist(self, search: Search, oldest: list[Observation]) -> list[Point]:
        # Threads would take the trials' cores, and make the rounding depend on the machine.
        with _thread_pools().limit(limits=1):
            return self._most_promising(search, oldest)

    def _most_promising(self, search: Search, oldest: list[Observation]) -> list[Point]:
        from orchestrator.sweeps.gaussian_process import Posterior, fitted_kernel

        cube = Cube(search.space)
        rng = np.random.default_rng(derive_seed(search.seed, "gp", len(search.observations)))
        kernel = fitted_kernel(*self._settled(oldest, cube.features(self._located(oldest, cube))))
        recent = best_and_latest(search, _BEST, _LATEST)
        known = [seen for seen in recent if seen.has_result]
        scores, positions = normal_scores(known), self._located(known, cube)
        x = cube.features(positions)
        expected, trends = self._transferred(search, cube, x)
        model = Posterior(kernel, x, scores - expected, trends)
        if waiting := [seen for seen in recent if not seen.has_result][-_BEST:]:
            # They are taken to end as foreseen, which sends the next proposal elsewhere.
            more = cube.features(self._located(waiting, cube))
            more_trends = self._transferred(search, cube, more)[1]
            y = np.append(scores - expected, model.mean(more, more_trends))
            x = np.vstack([x, more])
            model = Posterior(kernel, x, y, np.vstack([trends, more_trends]))

        def promise(candidates: Array) -> Array:
            features = cube.features(candidates)
            expected, trends = self._transferred(search, cube, features)
            mean, deviation = model.mean_and_deviation(features, trends)
            return expected + mean + _OPTIMISM * deviation

        candidates = rng.random((_WIDE, cube.size))
        if len(scores):
            leaders = positions[np.argsort(-scores, kind="stable")[:5]]
            near = rng.choice(leaders, _LOCAL) + rng.normal(0, NEAR, (_LOCAL, cube.size))
            near = np.where(np.isnan(near), rng.random(near.shape), near)
            candidates = np.vstack([candidates, reflected(near)])
        best = candidates[np.argsort(-promise(candidates), kind="stable")[:_SHORTLIST]]
        # Whole numbers and conditions move them, so they are judged again.
        points = list(map(cube.point, best))
        order = np.argsort(-promise(np.array(list(map(cube.position, points)))), kind="stable")
        return [points[index] for index in order]

    def _located(self, observations: Sequence[Observation], cube: Cube) -> Array:
        for seen in observations:
            if seen not in self._positions:
                self._positions[seen] = cube.position(seen.params)
        return np.array([self._positions[s] for s in observations]).reshape(-1, cube.size)

    @staticmethod
    def _settled(known: list[Observation], x: Array) -> tuple[Array, Array]:
        """The kernel's data, which seldom changes: the oldest results, at an epoch all reached."""
        from scipy.special import ndtri

        count = len(known)
        count = int(_REFIT ** int(math.log(count, _REFIT))) if count > 8 else count
        if not (oldest := known[:count]):
            return x, np.empty(0)
        epoch = min((seen.reached for seen in oldest if not seen.broken), default=math.inf)
        ranks = _middle_places(oldest, None if epoch == math.inf else int(epoch))
        return x[:count], -ndtri((ranks + 0.5) / count)

    def _transferred(self, search: Search, cube: Cube, x: Array) -> tuple[Array, Array]:
        """What the earlier sweeps expect at `x`, and the trends by which this one may differ."""
        level = np.ones((len(x), 1))
        if self._earlier is None:
            self._earlier = [
                self._model_of(Search(search.space, 0, s), cube) for s in search.earlier
            ]
        if not self._earlier:
            return np.zeros(len(x)), 0.3 * level
        each = np.stack([model.mean(x, 0 * level) for model in self._earlier], 1)
        shared = each.mean(1, keepdims=True)
        own = 0.5 * (each - shared) / len(self._earlier) ** 0.5
        return _TRUST * shared[:, 0], np.hstack([0.3 * level, 0.5 * shared, own])

    def _model_of(self, sweep: Search, cube: Cube) -> "Posterior":
        from orchestrator.sweeps.gaussian_process import Posterior, fitted_kernel

        known = [seen for seen in best_and_latest(sweep, _BEST, _LATEST) if seen.has_result]
        x, y = cube.features(self._located(known, cube)), normal_scores(known)
        return Posterior(fitted_kernel(x, y), x, y, np.zeros((len(x), 1)))
