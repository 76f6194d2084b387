"""`sweep.search=auto`: draws near what works and at random, and later asks `gp` too."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from orchestrator.config.space import Point, Space
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.cube import Cube, reflected
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, View
from orchestrator.sweeps.searchers.gp import NEAR, START, Gp
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.standings import ByResult, ByScore, best_and_latest

# How many of the first points earlier sweeps may steer. Past that, misleading ones cost more.
_WARM_POINTS = 20
# The share of the draws that lie near a good point, if the baseline is the worst or the best.
_LEAST_NEAR, _MOST_NEAR = 0.08, 0.8
_LEADERS = 3
# How often a draw near a point takes any one of a key's choices.
_ANY_CHOICE = 0.25
# Under a time limit, a draw's chance falls with this power of the seconds that it will take.
_THRIFT = 0.5
# One of so many draws is picked that way, by the paces of so many configurations.
_DRAWS, _PACES = 8, 100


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
    """It asks the model only as far as whole trainings or earlier sweeps stand behind it.

    On first epochs alone, the model seeks out quick starters, and these then crowd the rungs.
    """

    SCHEDULER = "promote"
    FROM_BASELINE = True

    def propose(self, search: Search) -> Iterator[Point]:
        settled, count = search.view(_Settled), len(search.observations)
        is_trusted = len(settled.whole) >= START or (search.earlier and count < _WARM_POINTS)
        if is_trusted and (count % 2 == 0 or not settled.cut_short):
            return super().propose(search)
        draws = _draws(search)
        if search.is_timed and search.space.dimensions:
            return chain(self._thrifty(list(islice(draws, _DRAWS)), search), draws)
        return draws

    def _thrifty(self, draws: list[Point], search: Search) -> list[Point]:
        """A ridge regression foresees the logarithm of each one's pace."""
        timed = [seen for seen in best_and_latest(search, 0, _PACES) if seen.pace]
        if len(timed) < START:
            return draws
        cube, logs = Cube(search.space), np.log([seen.pace for seen in timed])
        x = cube.features(self._located(timed, cube))
        x -= x.mean(0)
        slopes = np.linalg.solve(x.T @ x + 0.3 * np.eye(x.shape[1]), x.T @ logs)
        slowness = cube.features(np.array(list(map(cube.position, draws)))) @ slopes
        rng = np.random.default_rng(derive_seed(search.seed, "thrift", len(search.observations)))
        order = np.argsort(_THRIFT * slowness - rng.gumbel(size=len(draws)))
        return [draws[index] for index in order]


def _draws(search: Search) -> Iterator[Point]:
    """Some lie near the baseline or a leader, as in PriorBand (Mallik and others).

    Those pay only after a good baseline, so their share follows its place at the first rung.
    """
    if (baseline := search.baseline) is None or search.objectives > 1:
        yield from Random().propose(search)
        return
    cube, standing = Cube(search.space), _standing(search, baseline)
    best = search.view(ByResult).worst_first.entries[-_LEADERS:]
    leaders = [index for _, index in best if search.observations[index].reached] or [baseline]
    rng = np.random.default_rng(derive_seed(search.seed, "near", len(search.observations)))
    for at_random in Random().propose(search):
        if rng.random() < _LEAST_NEAR + (_MOST_NEAR - _LEAST_NEAR) * standing**4:
            centre = baseline if rng.random() < standing / 2 else rng.choice(leaders)
            yield _near(search.observations[centre].params, cube, search.space, rng)
        else:
            yield at_random
    yield from Random().propose(search)  # Those that were passed over may be the last of a space.


def _near(centre: Point, cube: Cube, space: Space, rng: np.random.Generator) -> Point:
    # A point of sweep.first may lie outside the space.
    near = np.clip(cube.position(centre), 0, 1) + rng.normal(0, NEAR, cube.size)
    anew = [d.choices is not None and rng.random() < _ANY_CHOICE for d in space.dimensions]
    return cube.point(np.where(np.isnan(near) | anew, rng.random(cube.size), reflected(near)))


def _standing(search: Search, baseline: int) -> float:
    """From 0 for the worst to 1 for the best. Before its result, it counts as alone and first."""
    seen, epoch = search.observations[baseline], search.first_rung or 1
    if seen.broken:
        return 0
    field = search.view(_Arrived, epoch).field
    place, size = (field.middle_place(baseline), len(field)) if seen.reached >= epoch else (0, 1)
    return 1 - (place + 0.5) / (size + 0.5)
