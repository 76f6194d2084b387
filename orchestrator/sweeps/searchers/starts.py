"""The points that come before any searcher's own."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from orchestrator.config.space import Point, Space
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.searchers import Observation, Search, Searcher

_FROM_EARLIER = 3


def starting_points(search: Search, first: list[Point], searcher: Searcher) -> Iterator[Point]:
    """The baseline, those of sweep.first, and a few leaders of the sweeps in sweep.warm_start."""
    by_place = zip_longest(*map(_leaders, () if searcher.EXHAUSTIVE else search.earlier))
    leaders = islice(filter(None, chain.from_iterable(by_place)), _FROM_EARLIER)
    given = [*first, *(_inside(seen.params, search.space) for seen in leaders)]
    baseline = search.space.template.baseline if searcher.FROM_BASELINE else None
    return chain([baseline] if baseline else [], completed(given, search.space, search.seed))


def completed(points: list[Point], space: Space, seed: int) -> Iterator[Point]:
    for number, point in enumerate(points):
        yield space.completed(point, derive_seed(seed, "start", number))


def _leaders(observations: list[Observation]) -> list[Observation]:
    sound = (seen for seen in observations if seen.result().allowed)
    return sorted(sound, key=Observation.result, reverse=True)


def _inside(point: Point, space: Space) -> Point:
    inside = {}
    for dimension in (dimension for dimension in space.dimensions if dimension.key in point):
        value = point[dimension.key]
        if dimension.choices is None and type(value) in (int, float):
            value = dimension.clipped(value)
        if dimension.holds(value):
            inside[dimension.key] = value
    return inside
