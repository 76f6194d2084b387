"""How `auto` spends epochs and seconds, on the simulated workers of the search benchmark."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from orchestrator.config.space import Dimension
from orchestrator.sweeps.clock import Clock
from scripts.benchmarks.search.ours import finish, replay_of
from scripts.benchmarks.search.tasks import EPOCHS, Trainer


@dataclass
class Task:
    """A lower x is better at every epoch, and y changes no loss."""

    seconds: Callable
    dimensions = (Dimension(key="x", low=0, high=1), Dimension(key="y", low=0, high=1))

    def losses(self, params, used):
        return [params["x"] + 1 / epoch for epoch in range(1, EPOCHS + 1)]


EVEN = Task(lambda params: 1.0)


def searched(task, seed=0, **how):
    study = replay_of(Trainer(task, distinct=False), seed, **how)
    return study, finish(study)


def whole(observations):
    return [seen for seen in observations if seen.reached == math.inf]


@pytest.mark.parametrize("guess", [None, {"x": 0.5, "y": 0.5}])
@pytest.mark.parametrize("workers", [16, 200])
def test_many_workers_spend_a_budget_as_one_would_but_sooner(workers, guess):
    _, alone = searched(EVEN, guess=guess, budget_epochs=250)
    study, together = searched(EVEN, guess=guess, workers=workers, budget_epochs=250)
    assert len(together) == pytest.approx(len(alone), rel=0.1)
    assert min(together, key=lambda seen: seen.params["x"]) in whole(together)
    assert study.spent() <= 250 and study.now < 100


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("workers", [1, 4])
def test_a_leader_that_is_slower_than_most_finishes_in_time(workers, seed):
    task = Task(lambda params: 4.0 if params["x"] < 0.05 else 0.5)
    _, seen = searched(task, seed, workers=workers, max_minutes=(500 if workers == 1 else 260) / 60)
    assert min(each.params["x"] for each in whole(seen)) < 0.05


def test_the_search_goes_on_after_a_baseline_that_took_most_of_the_time():
    task = Task(lambda params: 8.0 if params["y"] > 0.95 else 0.5)
    _, seen = searched(task, guess={"x": 0.9, "y": 1.0}, max_minutes=500 / 60)
    assert min(each.params["x"] for each in whole(seen)) < 0.2


def test_configurations_that_cannot_finish_do_not_keep_others_from_it():
    task = Task(lambda params: 10.0 if params["x"] < 0.1 else 0.5)
    _, seen = searched(task, max_minutes=400 / 60)
    assert min(each.params["x"] for each in whole(seen)) < 0.2


@pytest.mark.parametrize(
    ("limit", "least", "most"), [({"max_minutes": 8}, 0, 0.42), ({"budget_epochs": 400}, 0.42, 0.6)]
)
def test_only_a_time_limit_makes_auto_prefer_quick_configurations(limit, least, most):
    _, seen = searched(Task(lambda params: 0.2 * 50 ** params["y"]), **limit)
    assert least < np.mean([each.params["y"] for each in seen]) < most


def test_the_time_between_epochs_is_the_overhead():
    clock = Clock()
    for epoch in range(10):
        clock.count(saved=3.0 * epoch, seconds=2.0)
    assert (clock.pace, clock.overhead) == (3, 1)
