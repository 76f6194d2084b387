"""The driver's side of lanes: which jobs each card gets, and what becomes of them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from orchestrator.launch.dispatch import Dispatcher
from orchestrator.run.events import Event, Job, awaits_decision


@dataclass(frozen=True)
class JobOver:
    # It ran out of memory among so many trials, and is to be tried again.
    crowded_by: int | None = None


# What a card's worker tells of the job with that number.
News: TypeAlias = tuple[int, Event | JobOver]


@dataclass
class Orders:
    """The driver's answer. Once it leaves a card without any job, the worker ends."""

    jobs: dict[int, Job] = field(default_factory=dict)
    # Those that have waited for a decision, which is in their folders now.
    go_on: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Card:
    jobs: dict[int, Job]
    # How many its worker would like to have.
    width: int = 1
    # As in `Job.cards`.
    names: tuple[str, ...] = ()

    @property
    def has_room(self) -> bool:
        limits = [job.most_lanes or self.width for job in self.jobs.values()]
        return len(self.jobs) < min([self.width, *limits])


class Cards:
    def __init__(self, dispatcher: Dispatcher, most_trials: int) -> None:
        self._dispatcher, self._most_trials = dispatcher, most_trials
        self._numbers = itertools.count()
        self.in_use: list[Card] = []

    def open(self) -> Card | None:
        """One more card, with its first job."""
        if self._dispatcher.running >= self._most_trials or not (job := self._dispatcher.take()):
            return None
        self.in_use.append(card := Card({next(self._numbers): job}, names=job.cards))
        return card

    def answer(self, card: Card, news: Iterable[News], width: int, cards: int) -> Orders:
        """`cards` is how many there could be. Each gets a trial before any gets a second."""
        dispatcher, orders, card.width = self._dispatcher, Orders(), width
        for number, item in news:
            if not isinstance(item, JobOver):
                dispatcher.report(item)
                if awaits_decision(item):
                    orders.go_on.append(number)
            elif item.crowded_by:
                dispatcher.crowded(card.jobs.pop(number), item.crowded_by)
            else:
                dispatcher.done(card.jobs.pop(number))
        cards = min(cards, dispatcher.cards.usable) if dispatcher.cards else cards
        while self._is_next(card, cards) and (job := dispatcher.take(len(card.jobs), card.names)):
            number = next(self._numbers)
            card.jobs[number] = orders.jobs[number] = job
        if not card.jobs:
            self.in_use.remove(card)
        return orders

    def lose(self, card: Card) -> list[Job]:
        """Its worker is gone. Returns its job if it had only one, which may then be to blame."""
        if card in self.in_use:
            self.in_use.remove(card)
        if len(jobs := list(card.jobs.values())) < 2:
            return jobs
        self._dispatcher.lost_together(jobs)
        return []

    def _is_next(self, card: Card, cards: int) -> bool:
        if not card.has_room or self._dispatcher.running >= self._most_trials:
            return False
        fewest = min(len(other.jobs) for other in self.in_use if other.has_room)
        return not card.jobs or (len(self.in_use) >= cards and len(card.jobs) == fewest)
