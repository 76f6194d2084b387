"""`sweep.search=grid`: every point, in Hydra's order."""

from collections.abc import Iterator

from orchestrator.config.space import Point
from orchestrator.sweeps.searchers import SEARCHERS, Search, Searcher


@SEARCHERS.register("grid")
class Grid(Searcher):
    LEARNS = False
    EXHAUSTIVE = True

    _rest: Iterator[Point] | None = None

    def propose(self, search: Search) -> Iterator[Point]:
        self._rest = self._rest or search.space.points()
        return self._rest
