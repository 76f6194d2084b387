"""Schedulers choose how long each trial trains. Each module here registers one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse, islice
from typing import ClassVar

from orchestrator.config.space import Point, Space
from orchestrator.config.sweep import SweepConfig
from orchestrator.schema import Registry
from orchestrator.sweeps.clock import Clock
from orchestrator.sweeps.searchers import Curve, Observation, Search, View
from orchestrator.sweeps.searchers.choosing import searcher_of
from orchestrator.sweeps.searchers.starts import starting_points
from orchestrator.trainables.interface import CheckedConfig

_MOST_HOPELESS = 50
_WITNESSES = 8


class _Ledger(View):
    """Which trials wait or run, and what all have cost."""

    def __init__(self) -> None:
        # Each with its place in the order of the search.
        self.waiting: dict[Curve, tuple[int, int]] = {}
        self.running: dict[Curve, tuple[int, int]] = {}
        self.spent = 0
        self._costs: dict[Curve, int] = {}

    def update(self, changed: dict[int, Observation]) -> None:
        for index, seen in changed.items():
            for repeat, curve in enumerate(seen.curves):
                self.waiting.pop(curve, None)
                self.running.pop(curve, None)
                cost = curve.epochs
                if curve.state == "waiting":
                    self.waiting[curve] = index, repeat
                elif curve.state == "running":
                    self.running[curve] = index, repeat
                else:
                    # The epoch that broke counts too, so trials that fail at once use up a budget.
                    cost = max(cost + (curve.state == "broken"), 1)
                self.spent += cost - curve.reused - self._costs.get(curve, 0)
                self._costs[curve] = cost - curve.reused


class _Owed(View):
    """The epochs that the trials which have not ended still need."""

    def __init__(self, length: int | None) -> None:
        self._length, self.total = length or 0, 0
        self._each: dict[Curve, int] = {}

    def update(self, changed: dict[int, Observation]) -> None:
        for curve in (curve for seen in changed.values() for curve in seen.curves):
            self.total -= self._each.pop(curve, 0)
            if curve.state in ("waiting", "running"):
                self._each[curve] = max((curve.length or self._length) - curve.epochs, 1)
                self.total += self._each[curve]


class StudyState(ABC):
    """A sweep's configurations as a scheduler sees them, with nothing of folders or workers."""

    def __init__(self, space: Space, settings: SweepConfig, length: int | None) -> None:
        self.settings, self.searcher = settings, searcher_of(settings)
        self.search = Search(space, settings.seed, is_timed=settings.max_minutes is not None)
        # The epochs of one whole training. A script's are known once it has finished a trial.
        self.length = length
        self.clock = Clock()
        # The sweep has reached a limit, or the searcher has no new point.
        self.closed = self.exhausted = False
        self.observation_of: dict[Curve, Observation] = {}

    def waiting(self) -> list[Curve]:
        """Oldest first. Under a scheduler that pauses, these may be most of the trials."""
        waiting = self.search.view(_Ledger).waiting
        return sorted(waiting, key=waiting.__getitem__)

    def running(self) -> list[Curve]:
        return list(self.search.view(_Ledger).running)

    def is_baseline(self, curve: Curve) -> bool:
        """Then it trains to its end, since the winner is measured against it."""
        index = self.search.baseline
        return index is not None and curve in self.search.observations[index].curves

    def untrained_reports(self, curve: Curve) -> int:
        """1 if its first report is of the model as it began. A tie among trials shows that."""
        if curve.starts_untrained is not None:
            return int(curve.starts_untrained)
        curves = (other for seen in self.search.observations for other in seen.curves)
        firsts = [*islice((c.scores[0] for c in curves if c.scores and c is not curve), _WITNESSES)]
        return int(set(firsts) == set(curve.scores[:1]))

    def unspent(self) -> float:
        """What is left of sweep.budget_epochs, apart from what sweep.confirm will need."""
        if self.settings.budget_epochs is None:
            return math.inf
        kept = self.settings.confirmations * (self.length or 0)
        return self.settings.budget_epochs - kept - self.spent()

    def spent(self) -> int:
        """The epochs that the search has trained."""
        return self.search.view(_Ledger).spent

    def add_point(self, in_full: bool = True) -> Observation | None:
        """One more configuration, whose trials then wait. None if there is to be no other now.

        With `in_full`, the budget must last for it and for the other trials to finish.
        """
        wanted, observations = self.settings.trials, self.search.observations
        if self.closed or self.exhausted or (wanted is not None and len(observations) >= wanted):
            return None
        if in_full and observations and not self._can_finish_another():
            return None
        if (params := next(filter(self._is_new, self._starts), None)) is None:
            params = self._proposal()
        if params is None:
            self.exhausted = True
            return None
        self._taken.add(self._identity(params))
        return self._observe(params, self._create(params))

    def _proposal(self) -> Point | None:
        """A grid is trained whole. Other searches pass over the points that cannot win."""
        new = filter(self._is_new, self.searcher.propose(self.search))
        if (first := next(new, None)) is None or self.searcher.EXHAUSTIVE:
            return first
        tried = chain([first], islice(new, _MOST_HOPELESS))
        return next(filterfalse(self._is_hopeless, tried), first)

    def _is_new(self, params: Point) -> bool:
        return self._identity(params) not in self._taken

    def _is_hopeless(self, params: Point) -> bool:
        """Whether it is known, before any training, to break objective.require."""
        return False

    def _can_finish_another(self) -> bool:
        if self.settings.budget_epochs is None:
            return True
        owed = self.search.view(_Owed, self.length).total
        return self.unspent() - owed >= (self.length or 1) * self.settings.repeats

    @cached_property
    def _starts(self) -> Iterator[Point]:
        return starting_points(self.search, self.settings.first, self.searcher)

    def _observe(self, params: Point, curves: list[Curve]) -> Observation:
        if self.searcher.FROM_BASELINE and params == self.search.space.template.baseline:
            self.search.baseline = len(self.search.observations)
        self.search.observations.append(observation := Observation(params, curves))
        self.observation_of |= dict.fromkeys(curves, observation)
        return observation

    @cached_property
    def _taken(self) -> set[str]:
        return {self._identity(seen.params) for seen in self.search.observations}

    def _identity(self, params: Point) -> str:
        """Equal for points that train the same."""
        return repr(params)

    @abstractmethod
    def _create(self, params: Point) -> list[Curve]:
        """Makes the trials of a new configuration."""


@dataclass(frozen=True)
class NextTrials:
    """Waiting trials that train next."""

    curves: list[Curve]
    # They pause after this epoch, and wait to be chosen again.
    until: int | None = None


SCHEDULERS: Registry["Scheduler"] = Registry("scheduler", __name__)


@SCHEDULERS.register("none")
class Scheduler:
    """Trains every trial to its end, in order. The others change a part of that.

    A resume makes a new one, shows `stops` every saved epoch in order, and expects the same.
    """

    # Trials wait at their `rungs` for the answer of `stops`.
    STOPS: ClassVar[bool] = False
    # Trials take over each other's weights and change their values as they train.
    EVOLVES: ClassVar[bool] = False
    # All trials wait for each other at the same epochs, so none can train first and set the pace.
    SYNCHRONOUS: ClassVar[bool] = False
    # It leaves trials paused, and those that it never takes up again are stopped at the end.
    PAUSES: ClassVar[bool] = False
    # How many configurations it needs, whatever other limit there is, unless the user says.
    DEFAULT_TRIALS: ClassVar[int | None] = None
    # The searcher that sweep.search=auto stands for.
    AUTO_SEARCH: ClassVar[str] = "auto"

    def __init__(self, study: StudyState) -> None:
        self.study = study

    @classmethod
    def check(cls, settings: SweepConfig, objectives: int) -> None:
        """Raises BadInput for settings that it cannot be combined with."""

    @classmethod
    def check_trials(cls, candidates: Sequence[CheckedConfig]) -> None:
        """Raises BadInput for trials that it cannot schedule together."""

    @classmethod
    def check_growth(cls, key: str, sweep: str) -> None:
        """Raises BadInput if a resume cannot sweep this key anew."""

    @classmethod
    def fitted(cls, settings: SweepConfig, length: int | None) -> SweepConfig:
        """With the values that it decides once, when a sweep of trials of this length begins."""
        return settings

    def next_trials(self) -> NextTrials | None:
        """Asked when a worker is free. The sweep ends when there is none and nothing runs."""
        while not (waiting := self.study.waiting()) and self.study.add_point():
            pass
        return NextTrials(waiting) if waiting else None

    def rungs(self, length: int) -> Container[int]:
        """The epochs after which `stops` may stop a trial that can pause and knows its length."""
        return range(1, length + 1) if self.STOPS else ()

    def stops(self, curve: Curve, epoch: int) -> str | None:
        """The reason why the trial should end after this epoch, if it should."""
        return None
