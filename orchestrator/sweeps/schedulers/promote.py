"""`sweep.scheduler=promote`: halving that pauses trials, and later resumes the best.

A configuration trains from rung to rung, with all of its seeds and folds together. Every decision
follows from the curves alone, so a resume makes the same ones.
"""

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.schedulers import SCHEDULERS, NextTrials, Scheduler, StudyState
from orchestrator.sweeps.searchers import Curve, Observation, View
from orchestrator.sweeps.standings import Ladder, standings

# With this many trainings' worth of epochs left, finishing trials comes before starting more.
_ENDGAME = 1.3
# The first rung is raised until it is this share of a training, and no more configurations fit.
_SHORTEST_SHARE, _MOST_CONFIGURATIONS = 1 / 100, 500


@dataclass(frozen=True)
class _Contender:
    """The best configuration that is paused at a rung."""

    seen: Observation
    rung: int
    # How many did better up to that rung, how many got there, and how many have gone on from it.
    place: int
    field: int
    promoted: int

    def is_due(self, factor: int) -> bool:
        """Without the quota, most points of a searcher that keeps improving would go on."""
        return self.place < self.field // factor and self.promoted < self.field // (factor + 1)


def _paused_at(seen: Observation) -> int | None:
    states = {curve.state for curve in seen.curves}
    is_paused = "waiting" in states and states <= {"waiting", "ended"} and seen.reached < math.inf
    return int(seen.reached) if is_paused else None


class _Progress(View):
    """Where the configurations stand."""

    def __init__(self) -> None:
        self.complete: set[int] = set()
        # How many are paused at each rung.
        self.paused = Counter[int]()
        self._rungs: dict[int, int] = {}

    def update(self, changed: dict[int, Observation]) -> None:
        for index, seen in changed.items():
            self.complete.discard(index)
            if seen.reached == math.inf:
                self.complete.add(index)
            if index in self._rungs:
                self.paused[self._rungs.pop(index)] -= 1
            if (rung := _paused_at(seen)) is not None:
                self._rungs[index] = rung
                self.paused[rung] += 1
        self.paused = +self.paused


class _Unchecked(View):
    """The configurations that may be between two rungs, which lie where `length` puts them."""

    def __init__(self, length: int | None) -> None:
        self.newest_first = Ladder()

    def update(self, changed: dict[int, Observation]) -> None:
        for index in reversed(changed):
            self.newest_first.put(index, -index)


class _Rung(View):
    """The configurations that got to an epoch. Those that are paused there are marked."""

    def __init__(self, epoch: int, objectives: int) -> None:
        self._epoch, self.field = epoch, standings(objectives)
        self.promoted: set[int] = set()

    def update(self, changed: dict[int, Observation]) -> None:
        epoch = self._epoch
        arrived = {index: seen for index, seen in changed.items() if seen.reached >= epoch}
        results = {index: seen.result(epoch) for index, seen in arrived.items()}
        paused = {index for index, seen in arrived.items() if _paused_at(seen) == epoch}
        self.field.update(dict.fromkeys(changed) | results, paused)
        self.promoted.difference_update(changed)
        self.promoted.update(i for i, s in arrived.items() if s.reached > epoch or s.pending)


class _TrialsAt(View):
    """The single trials that got to an epoch."""

    def __init__(self, epoch: int, objectives: int) -> None:
        self._epoch, self.field = epoch, standings(objectives)

    def update(self, changed: dict[int, Observation]) -> None:
        epoch, curves = self._epoch, (c for seen in changed.values() for c in seen.curves)
        self.field.update(
            {c.number: c.result(epoch) if c.epochs >= epoch else None for c in curves}
        )


@SCHEDULERS.register("promote")
class Promote(Scheduler):
    STOPS = PAUSES = True

    def __init__(self, study: StudyState) -> None:
        super().__init__(study)
        self._factor = study.settings.promote.reduction
        self._first = study.search.first_rung = study.settings.promote.grace_epochs or 1

    @classmethod
    def fitted(cls, settings: SweepConfig, length: int | None) -> SweepConfig:
        if settings.promote.grace_epochs:
            return settings
        length, factor = length or 0, settings.promote.reduction
        # About a third of a budget goes to the first rung.
        epochs = (settings.budget_epochs or 0) / settings.repeats / 3
        wanted, first = max(length * _SHORTEST_SHARE, epochs / _MOST_CONFIGURATIONS), 1
        while first < wanted and first * factor**2 <= length:
            first *= factor
        promote = settings.promote.model_copy(update={"grace_epochs": first})
        return settings.model_copy(update={"promote": promote})

    def next_trials(self) -> NextTrials | None:
        study = self.study
        while not (chosen := self._on_its_way()) and not study.closed:
            left, contenders = self._epochs_left(), self._contenders()
            if left < _ENDGAME * self._length and (contenders or left < self._length):
                if study.search.observations:
                    return self._promoted(self._finisher(contenders, left))
            elif due := [c for c in contenders if c.is_due(self._factor)]:
                return self._promoted(due[-1])
            if not study.add_point(in_full=False):
                # No more will come, so the leaders of small fields go on too.
                due = [c for c in contenders if c.place < c.field / self._factor]
                if not due and study.exhausted and study.settings.budget_epochs:
                    return self._promoted(self._finisher(contenders, left))
                return self._promoted(due[0] if due else None)
        return chosen

    def rungs(self, length: int) -> Container[int]:
        """Its trials pause there, so nobody waits."""
        return ()

    def stops(self, curve: Curve, epoch: int) -> str | None:
        """A trial that cannot pause is stopped where another would have waited."""
        if curve.can_pause or self.study.is_baseline(curve):
            return None
        trained = epoch - self.study.untrained_reports(curve)
        if trained != self._next_rung(trained - 1, curve.length):
            return None
        search = self.study.search
        field = search.view(_TrialsAt, epoch, search.objectives).field
        is_ahead = field.place(curve.number) < len(field) / self._factor
        return None if is_ahead else "pruned: it cannot pause and is behind"

    @property
    def _length(self) -> float:
        """Until it is known, a tenth of the budget stands for it."""
        settings = self.study.settings
        return self.study.length or max((settings.budget_epochs or 0) / settings.repeats / 10, 1)

    def _next_rung(self, epoch: int, length: int | None) -> int | None:
        """None is the end of the training. Just before it, a pause would save nothing."""
        rung, length = self._first, length or self.study.length
        while rung <= epoch:
            rung *= self._factor
        return rung if length is None or rung * 1.5 <= length else None

    def _on_its_way(self) -> NextTrials | None:
        """New trials, and those that were interrupted between two rungs."""
        search = self.study.search
        unchecked = search.view(_Unchecked, self.study.length).newest_first
        while unchecked.entries:
            seen = search.observations[index := unchecked.entries[-1][1]]
            if waiting := [curve for curve in seen.curves if curve.state == "waiting"]:
                furthest = max([curve.epochs for curve in seen.curves])
                until = self._next_rung(furthest - 1, waiting[0].length)
                until = None if index == search.baseline else until
                if behind := [curve for curve in waiting if until is None or curve.epochs < until]:
                    return NextTrials(behind, until)
            unchecked.put(index, None)
        return None

    def _contenders(self) -> list[_Contender]:
        """From the lowest rung up."""
        search, contenders = self.study.search, []
        for epoch in sorted(search.view(_Progress).paused):
            rung = search.view(_Rung, epoch, search.objectives)
            best = rung.field.best_marked()
            standing = rung.field.place(best), len(rung.field), len(rung.promoted)
            contenders.append(_Contender(search.observations[best], epoch, *standing))
        return contenders

    def _epochs_left(self) -> float:
        """For each trial of a configuration, once the running trials have paused."""
        if self.study.settings.budget_epochs is None:
            return self.study.epochs_in_time / self.study.settings.repeats
        owed = sum(
            max((c.can_pause and c.until) or c.length or self._length, c.epochs + 1) - c.epochs
            for c in self.study.running()
        )
        left = min(self.study.unspent() - owed, self.study.epochs_in_time)
        return left / self.study.settings.repeats

    def _finisher(self, contenders: list[_Contender], left: float) -> _Contender | None:
        """Sorts out the lower rungs for as long as the leader can still be finished."""
        if not contenders or left < 1:
            return None
        furthest, length = contenders[-1], self._length
        none_complete = not self.study.search.view(_Progress).complete
        kept = length - furthest.rung if furthest.place == 0 or none_complete else 0
        leader: _Contender | None = furthest
        running = [c.until or length for c in self.study.running()]
        if max(running, default=0) > furthest.rung:  # The leader is among those.
            leader, kept = None, length - max(running)

        def is_affordable(c: _Contender) -> bool:
            step = (self._next_rung(c.rung, None) or length) - c.rung
            return left >= length - c.rung and (c is leader or left - step >= kept)

        affordable = filter(is_affordable, contenders)
        return min(affordable, key=lambda c: c.place and (c.place + 0.5) / c.field, default=leader)

    def _promoted(self, contender: _Contender | None) -> NextTrials | None:
        if contender is None:
            return None
        waiting = [curve for curve in contender.seen.curves if curve.state == "waiting"]
        return NextTrials(
            waiting, self._next_rung(max(c.epochs for c in waiting), waiting[0].length)
        )
