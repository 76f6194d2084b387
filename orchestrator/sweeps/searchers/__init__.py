"""Searchers choose which configurations to train. Each module here registers one."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.space import Point, Space
from orchestrator.schema import Registry


class Result(NamedTuple):
    """How good something is. Every objective has the sign that makes higher better."""

    # It meets objective.require.
    allowed: bool
    score: float
    # The objectives after the first.
    others: tuple[float, ...] = ()


WORST = Result(False, -math.inf)
# A view for each epoch of very long trials would fill the memory.
_MOST_VIEWS = 256


def places(results: Sequence[Result]) -> NDArray[np.intp]:
    """For each result, how many are better.

    Under several objectives, the better of two is the one that fewer others beat in all of them.
    """
    width = max((len(result.others) for result in results), default=0)
    allowed = np.array([result.allowed for result in results], bool)
    if width:
        table = np.array([(r.score, *(r.others or [-math.inf] * width)) for r in results])
        covered = np.all([column[:, None] <= column for column in table.T], axis=0)
        beaten = covered & ~covered.T
        costs = (beaten & (allowed >= allowed[:, None])).sum(1)
    else:
        costs = np.array([-result.score for result in results])
    found = np.empty(len(results), np.intp)
    for group, ahead in ((allowed, 0), (~allowed, allowed.sum())):
        found[group] = ahead + np.sort(costs[group]).searchsorted(costs[group])
    return found


@dataclass(eq=False)
class Curve:
    """One trial's learning curve so far."""

    number: int
    # The objective after each epoch, with the sign that makes higher better.
    scores: list[float] = field(default_factory=list)
    # What the trial ranks by: the score of its best epoch.
    best: float = -math.inf
    # A trial waits before it first trains and while it is paused. A broken one diverged or failed.
    state: Literal["waiting", "running", "ended", "broken"] = "waiting"
    # The epochs of its whole training, if they are known.
    length: int | None = None
    # What its epochs took to train, together.
    seconds: float = 0.0
    # The epoch at which it pauses next.
    until: int | None = None
    can_pause: bool = True
    # Whether its first report came before any training. Of a script, that may not be known.
    starts_untrained: bool | None = False
    # How many of its epochs an earlier sweep trained.
    reused: int = 0
    # Its result up to each epoch, if there are requirements or several objectives.
    results: dict[int, Result] = field(default_factory=dict)
    # Each is called whenever a field is set.
    watchers: list[Callable[[], None]] = field(default_factory=list, init=False, repr=False)
    # The best score up to each epoch, as far as it has been asked for.
    _peaks: list[float] = field(default_factory=list, init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for tell in getattr(self, "watchers", ()):
            tell()

    def record(self, scores: list[float], best: float, after: int) -> None:
        """These take the place of all scores after that epoch."""
        self.scores[after:], self._peaks[after:], self.best = scores, [], best

    @property
    def epochs(self) -> int:
        return len(self.scores)

    def result(self, epoch: int | None = None) -> Result:
        """That of its best epoch up to this one."""
        if not (epoch := self.epochs if epoch is None else min(epoch, self.epochs)):
            return WORST
        peaks = self._peaks
        for score in self.scores[len(peaks) : epoch]:
            peaks.append(max(peaks[-1], score) if peaks else score)
        return self.results.get(epoch) or Result(True, peaks[epoch - 1])


@dataclass(eq=False)
class Observation:
    """One configuration, with a curve for each of its repeats."""

    params: Point
    curves: list[Curve] = field(default_factory=list)

    @property
    def pending(self) -> bool:
        """A result is on its way."""
        return any(
            curve.state == "running" or (curve.state == "waiting" and not curve.scores)
            for curve in self.curves
        )

    @property
    def broken(self) -> bool:
        return any(curve.state == "broken" for curve in self.curves)

    @property
    def has_result(self) -> bool:
        if len(self.curves) == 1:  # Each proposal asks this of all that are under way.
            return bool(self.curves[0].scores) or self.curves[0].state == "broken"
        return bool(self.reached or self.broken)

    @property
    def score(self) -> float:
        """The mean of its trials' best scores so far, or minus infinity."""
        scores = [curve.best for curve in self.curves if math.isfinite(curve.best)]
        return statistics.fmean(scores) if scores and not self.broken else -math.inf

    @property
    def reached(self) -> float:
        """The epoch that all of its trials have reached. One that is complete has reached any."""
        return min([math.inf if c.epochs == c.length else c.epochs for c in self.curves])

    @property
    def pace(self) -> float:
        """The seconds that one of its epochs trains, or 0 if that is not known."""
        return sum(c.seconds for c in self.curves) / max(sum(c.epochs for c in self.curves), 1)

    def result(self, epoch: int | None = None) -> Result:
        """The mean of its trials' results up to this epoch."""
        results = [WORST if c.state == "broken" else c.result(epoch) for c in self.curves]
        if len(results) == 1 or WORST in results:
            return min(results)
        columns = zip(*((result.score, *result.others) for result in results), strict=True)
        score, *others = (sum(column) / len(results) for column in columns)
        return Result(all(result.allowed for result in results), score, tuple(others))


class View(ABC):
    """What follows from the observations, for `Search.view` to keep up to date."""

    @abstractmethod
    def update(self, changed: dict[int, Observation]) -> None:
        """Takes those that are new or may have changed, by their position in the search."""


ViewT = TypeVar("ViewT", bound=View)


@dataclass
class Search:
    """All that a proposal may depend on, so that a resume proposes the same."""

    space: Space
    seed: int
    # In the order in which they were proposed.
    observations: list[Observation] = field(default_factory=list)
    # Those of each sweep in sweep.warm_start. They may lack keys, or lie outside the space.
    earlier: list[list[Observation]] = field(default_factory=list)
    objectives: int = 1
    # The epoch at which new trials pause, if they do.
    first_rung: int | None = None
    # Where the user's own settings are among the observations, if the searcher starts from them.
    baseline: int | None = None
    # It has a time limit, so slow configurations leave room for fewer others.
    is_timed: bool = False

    def __post_init__(self) -> None:
        self._clock = count(1)
        # When each observation last changed and each view was last read, the latest last.
        self._changed: dict[int, int] = {}
        self._views: dict[Hashable, tuple[Any, int]] = {}

    def view(self, kind: Callable[..., ViewT], *arguments: Hashable) -> ViewT:
        """`kind(*arguments)`, at the cost of only what has changed since it was last read."""
        for index in range(len(self._changed), len(self.observations)):
            self._note(index)
            for curve in self.observations[index].curves:
                curve.watchers.append(partial(self._note, index))
        view: ViewT
        view, read = self._views.pop((kind, arguments), None) or (kind(*arguments), 0)
        news = takewhile(lambda change: change[1] > read, reversed(self._changed.items()))
        if changed := {index: self.observations[index] for index, _ in sorted(news)}:
            view.update(changed)
        self._views[kind, arguments] = view, next(self._clock)
        if len(self._views) > _MOST_VIEWS:
            del self._views[next(iter(self._views))]
        return view

    def _note(self, index: int) -> None:
        self._changed.pop(index, None)
        self._changed[index] = next(self._clock)


class Searcher(ABC):
    # It reads the results, so it is asked for a point only when a worker is free.
    LEARNS: ClassVar[bool] = True
    # It proposes every point of the space, so all are checked first and there is no default limit.
    EXHAUSTIVE: ClassVar[bool] = False
    # The scheduler that it gets unless the user names one.
    SCHEDULER: ClassVar[str] = "none"
    # The user's own settings come before its points, and no scheduler cuts them short.
    FROM_BASELINE: ClassVar[bool] = False

    def check(self) -> None:  # noqa: B027
        """Raises BadInput, before anything runs, if it cannot work."""

    @abstractmethod
    def propose(self, search: Search) -> Iterator[Point]:
        """Points in order of preference. The first that is new is trained, and none ends it."""


SEARCHERS: Registry[Searcher] = Registry("search", __name__)
