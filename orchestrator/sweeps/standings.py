"""Rankings that are kept up to date as results come in, in the order that `places` defines."""

import math
from bisect import bisect_left, insort
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from orchestrator.sweeps.searchers import Observation, Result, Search, View

# For each entry's number, its new result. None takes it out.
Changes: TypeAlias = Mapping[int, Result | None]
# Past this many changes, sorting all is quicker than counting each.
_MANY_CHANGES = 32


class Ladder:
    """Numbered entries in the order of their keys, and equals in that of their numbers."""

    def __init__(self) -> None:
        self.keys: dict[int, Any] = {}
        self.entries: list[tuple[Any, int]] = []

    def put(self, number: int, key: Any) -> None:
        """A key of None takes it out."""
        if (old := self.keys.pop(number, None)) is not None:
            del self.entries[bisect_left(self.entries, (old, number))]
        if key is not None:
            self.keys[number] = key
            insort(self.entries, (key, number))


class ByResult(View):
    """The configurations by their results so far, however long they have trained."""

    def __init__(self) -> None:
        self.worst_first = Ladder()

    def update(self, changed: dict[int, Observation]) -> None:
        for index, seen in changed.items():
            self.worst_first.put(index, (seen.result(), -index))


class ByScore:
    """Under one objective."""

    def __init__(self) -> None:
        self._all, self._marked = Ladder(), Ladder()

    def __len__(self) -> int:
        return len(self._all.entries)

    def update(self, changes: Changes, marked: Collection[int] = ()) -> None:
        for number, result in changes.items():
            key = result and (not result.allowed, -result.score)
            self._all.put(number, key)
            self._marked.put(number, key if number in marked else None)

    def place(self, number: int) -> int:
        return bisect_left(self._all.entries, (self._all.keys[number],))

    def middle_place(self, number: int) -> float:
        """Equals share the middle of their places."""
        last = bisect_left(self._all.entries, (self._all.keys[number], math.inf)) - 1
        return (self.place(number) + last) / 2

    def best_marked(self, count: int) -> list[int]:
        return [number for _, number in self._marked.entries[:count]]


class ByDominance:
    """Counts how many beat each entry, under any number of objectives.

    One result can move all others, so a change takes a pass of NumPy over them.
    """

    def __init__(self, objectives: int) -> None:
        self._results: dict[int, Result] = {}
        # NaN, which neither beats nor is beaten, fills the columns that have no entry.
        self._values = np.empty((objectives, 0))
        self._allowed, self._marked = np.empty(0, bool), np.empty(0, bool)
        self._beaten = np.empty(0, np.intp)

    def __len__(self) -> int:
        return len(self._results)

    def update(self, changes: Changes, marked: Collection[int] = ()) -> None:
        if (missing := max(changes, default=-1) + 1 - len(self._beaten)) > 0:
            self._grow(missing + len(self._beaten) // 8)
        self._marked[list(changes)] = [number in marked for number in changes]
        moved = {n: result for n, result in changes.items() if result != self._results.get(n)}
        at_once = len(self._values) == 1 and len(moved) > _MANY_CHANGES
        for number, result in moved.items():
            if self._results.pop(number, None) and not at_once:
                self._beaten -= self._duels(number)[0]
            self._values[:, number] = np.nan
            if result:
                self._results[number], self._allowed[number] = result, result.allowed
                others = result.others or [-math.inf] * (len(self._values) - 1)
                self._values[:, number] = result.score, *others
            if result and not at_once:
                won, lost = self._duels(number)
                self._beaten += won
                self._beaten[number] = np.count_nonzero(lost)
        if at_once:
            costs = -self._values[0]
            by_allowed = np.sort(costs[self._allowed]).searchsorted(costs)
            self._beaten = np.where(self._allowed, by_allowed, np.sort(costs).searchsorted(costs))

    def place(self, number: int) -> int:
        costs = self._costs()
        return int(np.count_nonzero(costs < costs[number]))

    def best_marked(self, count: int) -> list[int]:
        marked = np.flatnonzero(self._marked)
        # Equals go by their numbers.
        keys = self._costs()[marked] * len(self._marked) + marked
        best = np.partition(keys, count)[:count] if count < len(keys) else keys
        return [key % len(self._marked) for key in sorted(best.tolist())]

    def is_on_front(self, number: int) -> bool:
        return number in self._results and not self._beaten[number]

    def _costs(self) -> NDArray[np.intp]:
        size = len(self._beaten)
        return np.where(np.isnan(self._values[0]), 2 * size, self._beaten + size * ~self._allowed)

    def _duels(self, number: int) -> tuple[Any, Any]:
        """Those that it beats, and those that beat it."""
        own, allowed = self._values[:, number, None], self._allowed[number]
        under, over = (self._values <= own).all(0), (self._values >= own).all(0)
        won, lost = under & ~over, over & ~under
        return (won, lost & self._allowed) if allowed else (won & ~self._allowed, lost)

    def _grow(self, more: int) -> None:
        self._values = np.pad(self._values, ((0, 0), (0, more)), constant_values=np.nan)
        self._allowed = np.pad(self._allowed, (0, more))
        self._marked = np.pad(self._marked, (0, more))
        self._beaten = np.pad(self._beaten, (0, more))


class _ByFront(View):
    """As `ByResult`, under several objectives."""

    def __init__(self, objectives: int) -> None:
        self.ranked = ByDominance(objectives)

    def update(self, changed: dict[int, Observation]) -> None:
        self.ranked.update({index: seen.result() for index, seen in changed.items()}, changed)


def best_and_latest(search: Search, best: int, latest: int) -> list[Observation]:
    """What a model sees of a long history, so that each proposal costs the same.

    Those among the latest that have no result yet come on top, up to as many again.
    """
    observations, older, missing = search.observations, len(search.observations), latest
    pending: list[int] = []
    while older and missing:
        older -= 1
        if observations[older].has_result:
            missing -= 1
        else:
            pending.append(older)
    if search.objectives == 1:
        ranked = (index for _, index in reversed(search.view(ByResult).worst_first.entries))
    else:
        front = search.view(_ByFront, search.objectives).ranked
        ranked = (index for index in front.best_marked(best + len(observations) - older))
    leaders = islice((index for index in ranked if index < older), best)
    kept = {*leaders, *range(older, len(observations))}.difference(pending[latest:])
    return [observations[index] for index in sorted(kept)]


def standings(objectives: int) -> ByScore | ByDominance:
    return ByScore() if objectives == 1 else ByDominance(objectives)
