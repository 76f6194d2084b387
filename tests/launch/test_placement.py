"""Which card gets the next job."""

from collections import deque

import pytest

from orchestrator.launch.dispatch import Dispatcher, Plan
from orchestrator.launch.placement import Cards, JobOver
from orchestrator.run.events import Assignment, EpochSaved, Job
from orchestrator.store.runs import RunFolder


class Listed(Plan):
    def __init__(self, jobs):
        self.jobs = deque(jobs)

    def next_job(self, running):
        return self.jobs.popleft() if self.jobs else None


@pytest.fixture
def cards_for(tmp_path):
    def make(count, most=100):
        jobs = [Job((Assignment(RunFolder(tmp_path / str(n)), {}),)) for n in range(count)]
        return Cards(Dispatcher(Listed(jobs), lambda event: None, max_restarts=0), most)

    return make


def test_trials_are_spread_before_they_are_packed(cards_for):
    cards = cards_for(6)
    first = cards.open()
    assert not cards.answer(first, [], width=8, cards=2).jobs
    second = cards.open()
    second.width = 8
    for card in (first, first, second, first, second):
        cards.answer(card, [], width=8, cards=2)
        assert abs(len(first.jobs) - len(second.jobs)) <= 1
    assert len(first.jobs) == len(second.jobs) == 3


def test_max_concurrent_counts_the_trials_of_all_cards(cards_for):
    cards = cards_for(9, most=3)
    cards.answer(card := cards.open(), [], width=8, cards=1)
    assert len(card.jobs) == 3 and cards.open() is None


def test_only_the_trial_at_a_rung_is_told_to_go_on(cards_for):
    cards = cards_for(2)
    cards.answer(card := cards.open(), [], width=2, cards=1)
    news = [(n, EpochSaved(job.runs[0].folder, {}, n == 1)) for n, job in card.jobs.items()]
    assert cards.answer(card, news, width=2, cards=1).go_on == [1]


def test_a_crowded_trial_waits_for_half_the_company(cards_for):
    cards = cards_for(4)
    cards.answer(card := cards.open(), [], width=4, cards=1)
    crowded = card.jobs[0].runs
    assert not cards.answer(card, [(0, JobOver(crowded_by=4)), (1, JobOver())], 4, 1).jobs
    (again,) = cards.answer(card, [(2, JobOver())], 4, 1).jobs.values()
    assert again.runs == crowded and not card.has_room


def test_trials_that_were_lost_together_go_on_alone_and_only_then_are_blamed(cards_for):
    cards = cards_for(2)
    cards.answer(card := cards.open(), [], width=4, cards=1)
    assert cards.lose(card) == []
    assert not cards.answer(card := cards.open(), [], width=4, cards=1).jobs
    assert cards.lose(card) == list(card.jobs.values())
