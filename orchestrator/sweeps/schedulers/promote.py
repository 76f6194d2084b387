"""`sweep.scheduler=promote`: halving that pauses trials, and later resumes the best.

A configuration trains from rung to rung, with all of its seeds and folds together. Every decision
follows from the curves and the time that is left, so a resume makes the same ones.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.schedulers import SCHEDULERS, NextTrials, Scheduler, StudyState
from orchestrator.sweeps.searchers import Curve, Observation, View
from orchestrator.sweeps.standings import Ladder, standings

# With this many trainings' worth of epochs left, finishing trials comes before starting more.
_ENDGAME = 1.3
# The first rung is raised until it is this share of a training, and no more configurations fit.
_SHORTEST_SHARE, _MOST_CONFIGURATIONS = 1 / 100, 500
# A pace varies, so the time that is left is reckoned with this margin.
_SLOWER = 1.1
# So many of a rung's best may be passed over because they are too slow to finish in time.
_MOST_TOO_SLOW = 16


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


@dataclass(frozen=True)
class _Allowance:
    """What is left of the budget in epochs, or of the time limit in seconds."""

    left: float
    # Of one epoch of a configuration, and of the cheapest that a new one may be.
    price: Callable[[Observation], float]
    least_price: float
    is_time: bool

    def epochs(self, contenders: list[_Contender]) -> float:
        """At the price of the one that has got furthest."""
        price = self.price(contenders[-1].seen) if contenders else self.least_price
        return self.left / price if price else math.inf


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


class _Paces(View):
    def __init__(self) -> None:
        self.quickest_first = Ladder()

    def update(self, changed: dict[int, Observation]) -> None:
        for index, seen in changed.items():
            self.quickest_first.put(index, seen.pace if seen.reached else None)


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
            contenders = self._contenders()
            allowance = min(self._allowances(), key=lambda each: each.epochs(contenders))
            left, endgame = allowance.epochs(contenders), _ENDGAME * self._length
            is_ending = left < (endgame if contenders else self._length)
            if not is_ending and (due := [c for c in contenders if c.is_due(self._factor)]):
                return self._promoted(due[-1])
            # Waiting costs no epochs, and these trials may turn out to deserve the last ones.
            awaited = {} if allowance.is_time or left == math.inf else self._awaited()
            expected = sum(n * self._epochs_expected_after(rung) for rung, n in awaited.items())
            if awaited and left - expected < endgame:
                return None
            if is_ending and study.search.observations:
                finisher = self._finisher(contenders, allowance)
                if finisher or allowance.epochs([]) < self._length or not allowance.is_time:
                    return self._promoted(finisher)
            if not study.add_point(in_full=False):
                # No more will come, so the leaders of small fields go on too.
                due = [c for c in contenders if c.place < c.field / self._factor]
                if not due and study.exhausted and study.settings.budget_epochs:
                    return self._promoted(self._finisher(contenders, allowance))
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
        is_ahead = field.place(curve.number) < max(len(field) // (self._factor + 1), 1)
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
            leaders = rung.field.best_marked(_MOST_TOO_SLOW if search.is_timed else 1)
            if (best := self._quick_enough(leaders) if search.is_timed else leaders[0]) is None:
                continue
            standing = rung.field.place(best), len(rung.field), len(rung.promoted)
            contenders.append(_Contender(search.observations[best], epoch, *standing))
        return contenders

    def _allowances(self) -> Iterator[_Allowance]:
        yield _Allowance(self._epochs_left(), lambda seen: 1, 1, is_time=False)
        if self.study.search.is_timed:
            left, least = self.study.clock.seconds_left, self._least_seconds()
            yield _Allowance(left, lambda seen: self._seconds(seen.pace), least, is_time=True)

    def _epochs_left(self) -> float:
        """For each trial of a configuration, once the running trials have paused."""
        if self.study.settings.budget_epochs is None:
            return math.inf
        owed = sum(
            max((c.can_pause and c.until) or c.length or self._length, c.epochs + 1) - c.epochs
            for c in self.study.running()
        )
        return (self.study.unspent() - owed) / self.study.settings.repeats

    def _seconds(self, pace: float) -> float:
        """Until all trials of a configuration have trained one more epoch."""
        clock = self.study.clock
        turns = math.ceil(self.study.settings.repeats / clock.workers)
        return (pace + clock.overhead) * turns * _SLOWER

    def _least_seconds(self) -> float:
        """The fewer there have been, the quicker a new configuration may be than all of them."""
        paces = self.study.search.view(_Paces).quickest_first.entries
        return self._seconds(paces[0][0]) * (1 - 1 / len(paces)) if paces else 0

    def _quick_enough(self, leaders: list[int]) -> int | None:
        """The best that can finish in time. One that gets only halfway may still beat new ones."""
        left, observations = self.study.clock.seconds_left, self.study.search.observations

        def needs(index: int) -> float:
            seen = observations[index]
            return (self._length - seen.reached) * self._seconds(seen.pace)

        goes_on = needs(leaders[0]) <= 2 * left or self._length * self._least_seconds() > left
        # Without the margin, which a leader that has waited for its turn may just have used up.
        in_time = (index for index in leaders if needs(index) / _SLOWER <= left)
        return next(in_time, leaders[0] if goes_on else None)

    def _awaited(self) -> dict[int, int]:
        """How many trials are on their way to each rung."""
        return Counter(c.until for c in self.study.running() if c.can_pause and c.until)

    def _epochs_expected_after(self, rung: int) -> float:
        """What one more trial at this rung adds to the promotions, counted as `_epochs_left` is."""
        if rung >= self._length:
            return 0
        step = self._next_rung(rung, None) or math.ceil(self._length)
        own = (step - rung) / self.study.settings.repeats
        return (own + self._epochs_expected_after(step)) / (self._factor + 1)

    def _finisher(self, contenders: list[_Contender], allowance: _Allowance) -> _Contender | None:
        """Sorts out the lower rungs for as long as the leader can still be finished."""
        if not contenders or allowance.epochs(contenders) < 1:
            return None
        study, furthest, length, left = self.study, contenders[-1], self._length, allowance.left

        def cost(c: _Contender, until: float | None) -> float:
            return ((until or length) - c.rung) * allowance.price(c.seen)

        none_complete = not study.search.view(_Progress).complete
        kept = cost(furthest, None) if furthest.place == 0 or none_complete else 0
        leader: _Contender | None = furthest
        running = [c.until or length for c in study.running() if not study.is_baseline(c)]
        if max(running, default=0) > furthest.rung:
            # The leader is among those. It shares the epochs, but has its worker's time to itself.
            leader, kept = None, 0 if allowance.is_time else length - max(running)

        def is_affordable(c: _Contender) -> bool:
            step = cost(c, self._next_rung(c.rung, None))
            return left >= cost(c, None) and (c is leader or left - step >= kept)

        affordable = filter(is_affordable, contenders)
        return min(affordable, key=lambda c: c.place and (c.place + 0.5) / c.field, default=leader)

    def _promoted(self, contender: _Contender | None) -> NextTrials | None:
        if contender is None:
            return None
        waiting = [curve for curve in contender.seen.curves if curve.state == "waiting"]
        return NextTrials(
            waiting, self._next_rung(max(c.epochs for c in waiting), waiting[0].length)
        )
