"""How many trials a card should hold: more, for as long as that is faster and they fit."""

import statistics
from collections import defaultdict
from collections.abc import Hashable

_WIDTHS = (1, 4, 8, 16)
_LEAST_GAIN = 1.05
# A width is judged after this many steps of each lane, and no sooner than this.
_STEPS_TO_JUDGE, _SECONDS_TO_JUDGE = 256, 0.5
# A wider one that was no faster is tried again after this long, since the trials change.
_REST_SECONDS = 10
# A trial that takes more of the card's memory keeps the card busy alone.
_MOST_MEMORY = 1 / 8
# The next trial may be larger than those so far.
_HEADROOM = 2


class Width:
    def __init__(self) -> None:
        self._level, self._fitting, self._most = 0, 1, _WIDTHS[-1]
        self._is_on_trial, self._not_before = False, 0.0
        # For each kind of step: the card's seconds, and the steps that they went into.
        self._spent: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0])
        self._narrower: dict[Hashable, float] = {}
        self._began: float | None = None

    @property
    def lanes(self) -> int:
        return min(_WIDTHS[self._level], self._fitting, self._most)

    def note_memory(self, lanes: int, used: int, free: int, total: int) -> None:
        """Of a moment at which each of the `lanes` has taken some steps."""
        each = max(used / lanes, 1)
        more = int(free / (_HEADROOM * each))
        self._fitting = 1 if each > total * _MOST_MEMORY else lanes + more

    def note_crowding(self, lanes: int) -> None:
        """So many have run out of memory."""
        self._most = max(min(self._most, lanes - 1), 1)

    def note_steps(
        self, lanes: int, kind: Hashable, steps: int, seconds: float, now: float
    ) -> None:
        """One of the `lanes` has taken that long for its latest steps."""
        if not 0.75 * self.lanes <= lanes <= self.lanes or now < self._not_before:
            return
        self._began = now if self._began is None else self._began
        self._spent[kind][0] += seconds / lanes
        self._spent[kind][1] += steps
        taken = sum(steps for _, steps in self._spent.values())
        if taken >= _STEPS_TO_JUDGE * lanes and now - self._began >= _SECONDS_TO_JUDGE:
            self._judge(now)

    def _judge(self, now: float) -> None:
        """Trials differ in speed, so only steps of one kind are compared."""
        costs = {kind: seconds / steps for kind, (seconds, steps) in self._spent.items()}
        gains = [self._narrower[kind] / costs[kind] for kind in costs.keys() & self._narrower]
        self._spent.clear()
        self._narrower, self._began = costs, None
        if self._is_on_trial and gains and statistics.fmean(gains) < _LEAST_GAIN:
            self._level, self._not_before = self._level - 1, now + _REST_SECONDS
            self._is_on_trial = False
        else:
            self._is_on_trial = _WIDTHS[self._level] < min(self._fitting, self._most)
            self._level += self._is_on_trial
