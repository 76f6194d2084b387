"""What every registered searcher must do."""

import math
import subprocess
import sys
from unittest import mock

import pytest

from orchestrator.config.space import Dimension, Space, Template, Variant
from orchestrator.sweeps.searchers import SEARCHERS, Curve, Observation, Search

KINDS = ["a", ["b"], {"c": 1}]
LISTS = [
    Dimension(key="kind", choices=KINDS),
    Dimension(key="depth", low=1, high=4, integer=True),
    Dimension(key="width", choices=[8, 16, 24], ordered=True, when={"kind": ["a"]}),
]
RATE = Dimension(key="x", low=1e-6, high=1, log=True)

every_searcher = pytest.mark.parametrize("name", SEARCHERS.classes())


def space_of(dimensions):
    return Space(dimensions, Template(variants=[Variant(choices={}, tree={})], directory="."))


def space_for(name):
    return space_of(LISTS if SEARCHERS.classes()[name].EXHAUSTIVE else [RATE, *LISTS])


def score(point):
    return -abs(math.log10(point.get("x", 1)) + 2) - (point["kind"] != ["b"])


def finished(point, number):
    return Curve(number, [score(point)], score(point), "ended", length=1)


def after_one_epoch_of(length):
    return lambda point, number: Curve(number, [score(point)], score(point), "waiting", length)


def first_new(searcher, search):
    taken = [seen.params for seen in search.observations]
    return next((point for point in searcher.propose(search) if point not in taken), None)


def searched(name, space, count, curve_of=finished):
    searcher, search = SEARCHERS.classes()[name](), Search(space, seed=0)
    while len(search.observations) < count and (point := first_new(searcher, search)):
        search.observations.append(Observation(point, [curve_of(point, len(search.observations))]))
    return search


def any_state(point, number):
    return [
        Curve(number, [], -math.inf, "broken"),
        Curve(number, [], -math.inf, "running"),
        Curve(number, [-1e30], -1e30, "waiting"),
        Curve(number, [-math.inf, score(point)], score(point), "running"),
        finished(point, number),
    ][number % 5]


@every_searcher
@pytest.mark.parametrize("curve_of", [finished, any_state])
def test_points_lie_in_the_space_and_obey_its_conditions(name, curve_of):
    points = [seen.params for seen in searched(name, space_for(name), 18, curve_of).observations]
    assert len(points) == 18
    for point in points:
        assert point["kind"] in KINDS
        assert type(point["depth"]) is int
        assert 1 <= point["depth"] <= 4
        assert 1e-6 <= point.get("x", 1) <= 1
        assert point.get("width") in ([8, 16, 24] if point["kind"] == "a" else [None])


@every_searcher
def test_a_new_searcher_goes_on_as_the_old_one_would(name):
    whole = searched(name, space_for(name), 14)
    for done in (0, 5, 13):
        so_far = Search(whole.space, 0, whole.observations[:done])
        assert first_new(SEARCHERS.classes()[name](), so_far) == whole.observations[done].params


@every_searcher
def test_a_finite_space_is_used_up_and_then_the_search_ends(name):
    assert len(searched(name, space_of(LISTS), 99).observations) == 20


@every_searcher
def test_the_search_goes_on_when_every_trial_breaks(name):
    search = searched(name, space_for(name), 14, lambda _, number: Curve(number, state="broken"))
    assert len(search.observations) == 14


@pytest.mark.parametrize("name", [n for n, kind in SEARCHERS.classes().items() if kind.LEARNS])
def test_a_searcher_that_learns_homes_in_where_random_search_does_not(name):
    def late_scores(name):
        search = searched(name, space_of([RATE, LISTS[0]]), 40)
        return sum(seen.score for seen in search.observations[20:])

    assert late_scores(name) > 0.7 * late_scores("random")


def test_searchers_and_schedulers_import_neither_pytorch_nor_ray():
    code = (
        "import sys; from tests.sweeps.test_searchers import *;"
        "from orchestrator.sweeps.schedulers import SCHEDULERS; SCHEDULERS.classes();"
        "[searched(name, space_for(name), 12) for name in SEARCHERS.classes()];"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("length", "twin"), [(1, "gp"), (50, "random")])
def test_auto_asks_its_model_about_whole_trainings_and_not_about_first_epochs(length, twin):
    def points(name):
        search = searched(name, space_for(name), 14, after_one_epoch_of(length))
        return [seen.params for seen in search.observations]

    assert points("auto") == points(twin)
    assert points("gp") != points("random")


@pytest.mark.parametrize(("count", "twin"), [(18, "gp"), (20, "random")])
def test_earlier_sweeps_steer_only_the_first_points_of_auto(count, twin):
    search = searched("random", space_for("auto"), count, after_one_epoch_of(50))
    search.earlier = [searched("random", search.space, 12).observations]
    points = {n: first_new(SEARCHERS.classes()[n](), search) for n in ("auto", "gp", "random")}
    assert points["auto"] == points[twin]
    assert points["gp"] != points["random"]


@pytest.mark.parametrize(("outstanding", "fits"), [(16, 8), (200, 2)])
def test_a_crowd_of_workers_shares_the_models_fits(outstanding, fits):
    search, searcher = (
        searched("random", space_for("gp"), 20 + outstanding),
        SEARCHERS.named("gp", "")(),
    )
    for seen in search.observations[20:]:
        seen.curves[0].record([], -math.inf, after=0)
        seen.curves[0].state = "running"
    with mock.patch.object(searcher, "_shortlist", wraps=searcher._shortlist) as fitted:
        for _ in range(8):
            search.observations.append(Observation(first_new(searcher, search), [Curve(0)]))
    assert fitted.call_count == fits
    assert len({repr(seen.params) for seen in search.observations[-8:]}) == 8
