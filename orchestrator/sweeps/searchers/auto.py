"""`sweep.search=auto`: draws near what works and at random, of which a model picks the best."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from orchestrator.config.space import Point
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.cube import Cube, reflected
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, View
from orchestrator.sweeps.searchers.gp import NEAR, START, Gp, middle_places, one_thread
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.standings import ByResult, ByScore, best_and_latest

# How many of the first points earlier sweeps may steer. Past that, misleading ones cost more.
_WARM_POINTS = 20
# The share of the draws that lie near a good point, if the baseline is the worst or the best.
_LEAST_NEAR, _MOST_NEAR = 0.08, 0.8
_LEADERS = 3
# How often a draw near a point takes any one of a key's choices.
_ANY_CHOICE = 0.25
# The model picks among so many draws. With more, quick starters would crowd the rungs.
_DRAWS = 3
_BEST, _LATEST = 30, 70
# Under a time limit, a draw that is e times as slow must be better by so many deviations.
_THRIFT = 0.4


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
                (self.whole if seen.reached == np.inf else self.cut_short).add(index)


class _Arrived(View):
    """The configurations that got to an epoch."""

    def __init__(self, epoch: int) -> None:
        self._epoch, self.field = epoch, ByScore()

    def update(self, changed: dict[int, Observation]) -> None:
        epoch = self._epoch
        arrived = {i: s.result(epoch) for i, s in changed.items() if s.reached >= epoch}
        self.field.update(dict.fromkeys(changed) | arrived)


@SEARCHERS.register("auto")
class Auto(Gp):
    """The model roams freely only as far as whole trainings or earlier sweeps stand behind it."""

    SCHEDULER = "promote"
    REDUCTION = 2
    FROM_BASELINE = True

    def propose(self, search: Search) -> Iterator[Point]:
        settled, count = search.view(_Settled), len(search.observations)
        is_trusted = len(settled.whole) >= START or (search.earlier and count < _WARM_POINTS)
        if is_trusted and (count % 2 == 0 or not settled.cut_short):
            return super().propose(search)
        at_random = Random().propose(search)
        if search.objectives > 1 or not search.space.dimensions:
            return at_random
        cube = Cube(search.space)
        return chain(self._best_first(_draws(search, cube, at_random), search, cube), at_random)

    def _best_first(self, draws: list[Point], search: Search, cube: Cube) -> list[Point]:
        known = [s for s in best_and_latest(search, _BEST, _LATEST) if s.has_result]
        if len(known) < START:
            return draws
        from scipy.special import ndtri

        from orchestrator.sweeps.gaussian_process import Posterior, expected_kernel

        merit = -ndtri((middle_places(known, None) + 0.5) / len(known))
        if search.is_timed and (paces := np.array([seen.pace for seen in known])).any():
            logs = np.log(paces[paces > 0])
            merit[paces > 0] -= _THRIFT * (logs - logs.mean())
        x = cube.features(self._located(known, cube))
        drawn = cube.features(np.array(list(map(cube.position, draws))))
        with one_thread():
            model = Posterior(expected_kernel(x.shape[1]), x, merit, np.zeros((len(x), 1)))
            expected = model.mean(drawn, np.zeros((len(drawn), 1)))
        return [draws[index] for index in np.argsort(-expected, kind="stable")]


def _draws(search: Search, cube: Cube, at_random: Iterator[Point]) -> list[Point]:
    """Some lie near the baseline or a leader, as in PriorBand (Mallik and others).

    Those pay only after a good baseline, so their share follows its place at the first rung.
    """
    if (baseline := search.baseline) is None:
        return [next(at_random) for _ in range(_DRAWS)]
    standing = _standing(search, baseline)
    best = search.view(ByResult).worst_first.entries[-_LEADERS:]
    leaders = [index for _, index in best if search.observations[index].reached] or [baseline]
    rng = np.random.default_rng(derive_seed(search.seed, "near", len(search.observations)))

    def near_a_good_point() -> Point:
        centre = baseline if rng.random() < standing / 2 else leaders[rng.integers(len(leaders))]
        near = cube.position(search.observations[centre].params) + rng.normal(0, NEAR, cube.size)
        anew = [
            d.choices is not None and rng.random() < _ANY_CHOICE for d in search.space.dimensions
        ]
        return cube.point(np.where(np.isnan(near) | anew, rng.random(cube.size), reflected(near)))

    share = _LEAST_NEAR + (_MOST_NEAR - _LEAST_NEAR) * standing**4
    return [near_a_good_point() if rng.random() < share else next(at_random) for _ in range(_DRAWS)]


def _standing(search: Search, baseline: int) -> float:
    """From 0 for the worst to 1 for the best. Before its result, it counts as alone and first."""
    seen, epoch = search.observations[baseline], search.first_rung or 1
    if seen.broken:
        return 0
    field = search.view(_Arrived, epoch).field
    place, size = (field.middle_place(baseline), len(field)) if seen.reached >= epoch else (0, 1)
    return 1 - (place + 0.5) / (size + 0.5)
