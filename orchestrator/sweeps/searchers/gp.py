"""`sweep.search=gp`: a Gaussian process on the configurations' ranks.

Ranks make a diverged trial merely the worst, and let trials that stopped at different epochs and
sweeps on other data inform one model.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.space import Point
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.cube import Array, Cube
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, Searcher, View, places
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.standings import ByDominance, ByResult

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

    from orchestrator.sweeps.gaussian_process import Posterior

# How many results there must be before the model is asked.
_START = 8
# How many deviations of optimism a candidate gets.
_OPTIMISM = 1.0
# Candidates are drawn from the whole cube, and around the leaders at this distance.
_WIDE, _LOCAL, _NEAR = 300, 200, 0.15
# How much of the earlier sweeps' ranking is expected to hold in this one.
_TRUST = 0.7
# Of a longer history it sees the best and the latest, so that each proposal costs the same.
_BEST, _LATEST = 60, 140
# The kernel is fitted again whenever the results have grown by this factor.
_REFIT = 1.3
_SHORTLIST = 12
# How many of `auto`'s first points earlier sweeps may steer. Past that, misleading ones cost more.
_WARM_POINTS = 20
# The share of `auto`'s draws that lie near a good point, if the baseline is the worst or the best.
_LEAST_NEAR, _MOST_NEAR = 0.08, 0.8
_LEADERS = 3
# How often a draw near a point takes any one of a key's choices.
_ANY_CHOICE = 0.25


def _judged_at(seen: Observation) -> float:
    """The epoch at which it is compared, or -1 while it has no result."""
    return 0 if seen.broken else seen.reached or -1


class _Known(View):
    def __init__(self) -> None:
        self.judged_at = np.empty(0)

    def update(self, changed: dict[int, Observation]) -> None:
        if (new := max(changed) + 1 - len(self.judged_at)) > 0:
            self.judged_at = np.append(self.judged_at, np.empty(new))
        self.judged_at[list(changed)] = list(map(_judged_at, changed.values()))


class _Field(View):
    """All that are compared at this epoch or a later one."""

    def __init__(self, epoch: float, objectives: int) -> None:
        self._epoch, self.ranked = epoch, ByDominance(objectives)

    def update(self, changed: dict[int, Observation]) -> None:
        until = None if self._epoch in (0, math.inf) else int(self._epoch)
        results = {i: s.result(until) for i, s in changed.items() if _judged_at(s) >= self._epoch}
        self.ranked.update(dict.fromkeys(changed) | results)


def normal_scores(search: Search) -> tuple[NDArray[np.intp], Array]:
    """The observations that the model sees, and each one's rank among all that trained as long.

    Under halving those others were the leaders, so this is also about its rank among all.
    """
    from scipy.special import ndtri

    judged_at = search.view(_Known).judged_at
    known, ranks = np.flatnonzero(judged_at >= 0), np.empty(len(judged_at))
    for epoch in np.unique(judged_at[known]).tolist():
        own = np.flatnonzero(judged_at == epoch)
        ranks[own] = search.view(_Field, epoch, search.objectives).ranked.middle_places(own)
    if len(older := known[:-_LATEST]) > _BEST:
        near = older[ranks[older] <= np.partition(ranks[older], _BEST)[_BEST]]
        best = near[np.argsort(ranks[near], kind="stable")[:_BEST]]
        kept = np.append(np.sort(best), known[-_LATEST:])
    else:
        kept = known
    return kept, np.asarray(-ndtri((ranks[kept] + 0.5) / len(known)))


def _picked(search: Search, positions: NDArray[np.intp]) -> list[Observation]:
    return [search.observations[index] for index in positions.tolist()]


def _middle_places(observations: Sequence[Observation], epoch: int | None) -> Array:
    """Equals share the middle of their places."""
    found = places([seen.result(epoch) for seen in observations])
    return np.asarray(found + (np.bincount(found)[found] - 1) / 2)


def _reflected(positions: Array) -> Array:
    """Into the cube. Clipping would pile them up on its edges."""
    return np.asarray(1 - abs(1 - abs(positions).clip(0, 2)))


@cache
def _thread_pools() -> "ThreadpoolController":
    """Looking for them takes longer than a proposal."""
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@SEARCHERS.register("gp")
class Gp(Searcher):
    def __init__(self) -> None:
        # Both only spare work: a proposal depends on nothing but the search.
        self._positions: dict[Observation, list[float]] = {}
        self._earlier: list[Posterior] | None = None

    def propose(self, search: Search) -> Iterator[Point]:
        known = np.flatnonzero(search.view(_Known).judged_at >= 0)
        if search.space.dimensions and (search.earlier or len(known) >= _START):
            yield from self._shortlist(search, _picked(search, known[: _BEST + _LATEST]))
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
        kept, scores = normal_scores(search)
        positions = self._located(_picked(search, kept), cube)
        x = cube.features(positions)
        expected, trends = self._transferred(search, cube, x)
        model = Posterior(kernel, x, scores - expected, trends)
        if waiting := _picked(search, np.flatnonzero(search.view(_Known).judged_at < 0)[-_BEST:]):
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
            near = rng.choice(leaders, _LOCAL) + rng.normal(0, _NEAR, (_LOCAL, cube.size))
            near = np.where(np.isnan(near), rng.random(near.shape), near)
            candidates = np.vstack([candidates, _reflected(near)])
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

        kept, y = normal_scores(sweep)
        x = cube.features(self._located(_picked(sweep, kept), cube))
        return Posterior(fitted_kernel(x, y), x, y, np.zeros((len(x), 1)))


class _Settled(View):
    """The sound configurations that have no result on its way."""

    def __init__(self) -> None:
        self.whole: set[int] = set()
        self.cut_short: set[int] = set()

    def update(self, changed: dict[int, Observation]) -> None:
        for index, seen in changed.items():
            self.whole.discard(index)
            self.cut_short.discard(index)
            if not (seen.pending or seen.broken):
                (self.whole if seen.reached == math.inf else self.cut_short).add(index)


@SEARCHERS.register("auto")
class Auto(Gp):
    """It asks the model only as far as whole trainings or earlier sweeps stand behind it.

    On first epochs alone, the model seeks out quick starters, and these then crowd the rungs.
    """

    SCHEDULER = "promote"
    FROM_BASELINE = True

    def propose(self, search: Search) -> Iterator[Point]:
        settled, count = search.view(_Settled), len(search.observations)
        takes_turns = len(settled.whole) >= _START or (search.earlier and count < _WARM_POINTS)
        if not settled.cut_short or (takes_turns and count % 2 == 0):
            return super().propose(search)
        return chain(_near_good_points(search), Random().propose(search))


def _near_good_points(search: Search) -> Iterator[Point]:
    """Now and then a point near the baseline or a leader, as in PriorBand (Mallik and others).

    Such draws pay only after a good baseline, so their share follows its place at the first rung.
    """
    epoch = search.first_rung or 1
    if (baseline := search.baseline) is None or search.objectives > 1:
        return
    standing = 0.0
    if _judged_at(search.observations[baseline]) >= epoch:
        field = search.view(_Field, epoch, search.objectives).ranked
        standing = 1 - (field.middle_places(np.array([baseline]))[0] + 0.5) / (len(field) + 0.5)
    rng = np.random.default_rng(derive_seed(search.seed, "near", len(search.observations)))
    if rng.random() < _LEAST_NEAR + (_MOST_NEAR - _LEAST_NEAR) * standing**4:
        leaders = [index for _, index in search.view(ByResult).worst_first.entries[-_LEADERS:]]
        centre = baseline if rng.random() < standing / 2 else rng.choice(leaders)
        cube = Cube(search.space)
        near = cube.position(search.observations[centre].params) + rng.normal(0, _NEAR, cube.size)
        anew = [
            d.choices is not None and rng.random() < _ANY_CHOICE for d in search.space.dimensions
        ]
        yield cube.point(np.where(np.isnan(near) | anew, rng.random(cube.size), _reflected(near)))
