"""`sweep.search=random`: independent draws from the space."""

import random
from collections.abc import Iterator

from orchestrator.config.space import Point
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.searchers import SEARCHERS, Search, Searcher

_TRIES = 200


@SEARCHERS.register("random")
class Random(Searcher):
    LEARNS = False

    def propose(self, search: Search) -> Iterator[Point]:
        rng = random.Random(derive_seed(search.seed, "point", len(search.observations)))
        for _ in range(_TRIES):
            yield search.space.sample(rng)
        if search.space.finite:  # Draws may keep missing its last few points.
            yield from search.space.points()
