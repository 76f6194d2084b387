"""What is kept up to date equals the plain rule, and its cost does not grow with the sweep."""

import cProfile
import math
import random
from functools import partial
from itertools import chain, islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.store.runs import Outcome
from orchestrator.sweeps.analysis.ranking import rank
from orchestrator.sweeps.schedulers import SCHEDULERS, StudyState
from orchestrator.sweeps.searchers import WORST, Curve, Observation, Result, gp, places
from orchestrator.sweeps.sparing import Expendable, expendable
from orchestrator.sweeps.standings import ByDominance, best_and_latest, standings
from tests.sweeps.test_search import trial
from tests.sweeps.test_searchers import RATE, space_of

LENGTH = 14


class Simulated(StudyState):
    """Workers report made-up results, with many ties, in a random order."""

    def __init__(self, seed, objectives=1, pauses=True, levels=6, **settings):
        super().__init__(space_of([RATE]), SweepConfig(**{"search": "random"} | settings), LENGTH)
        self.search.objectives, self._pauses, self._levels = objectives, pauses, levels
        self.scheduler = SCHEDULERS.named(settings["scheduler"], "sweep.scheduler")(self)
        self.curves, self._rng = [], random.Random(seed)

    def _create(self, params):
        numbers = range(len(self.curves), len(self.curves) + self.settings.seeds)
        self.curves += [Curve(number, length=LENGTH, can_pause=self._pauses) for number in numbers]
        return self.curves[numbers[0] :]

    def reports(self, workers):
        """Yields each curve that has a new epoch, and the scheduler's verdict on it."""
        rng, running = self._rng, []
        while True:
            while len(running) < workers and (chosen := self.scheduler.next_trials()):
                for curve in chosen.curves:
                    curve.state, curve.until = "running", chosen.until
                running += chosen.curves
            if not running:
                return
            curve = running.pop(rng.randrange(len(running)))
            if rng.random() < 0.03:
                curve.state = rng.choice(["broken", "ended", "waiting"])
                continue
            score, *others = (rng.randrange(self._levels) for _ in range(self.search.objectives))
            curve.record([score], best := max(curve.best, score), after=curve.epochs)
            curve.results[curve.epochs] = Result(rng.random() < 0.8, best, tuple(others))
            yield curve, (reason := self.scheduler.stops(curve, curve.epochs))
            if reason or curve.epochs == LENGTH:
                curve.state = "ended"
            elif curve.can_pause and curve.epochs == curve.until:
                curve.state = "waiting"
            else:
                running.append(curve)


sweeps = given(st.integers(0, 9999), st.integers(1, 3), st.integers(1, 2), st.integers(1, 6))


def plain_contenders(observations):
    def is_paused(seen):
        states = {curve.state for curve in seen.curves}
        return "waiting" in states and states <= {"waiting", "ended"} and seen.reached < math.inf

    for rung in sorted({seen.reached for seen in observations if is_paused(seen)}):
        field = [seen for seen in observations if seen.reached >= rung]
        ranked = places([seen.result(rung) for seen in field])
        paused = [i for i, seen in enumerate(field) if is_paused(seen) and seen.reached == rung]
        best = min(paused, key=ranked.__getitem__)
        promoted = sum(seen.reached > rung or seen.pending for seen in field)
        yield field[best], rung, ranked[best], len(field), promoted


@sweeps
def test_promote_sees_what_it_would_by_ranking_all_again(seed, objectives, seeds, workers):
    study = Simulated(seed, objectives, scheduler="promote", seeds=seeds, budget_epochs=90)
    for _ in study.reports(workers):
        found = [tuple(vars(contender).values()) for contender in study.scheduler._contenders()]
        assert found == list(plain_contenders(study.search.observations))
        assert study.waiting() == [curve for curve in study.curves if curve.state == "waiting"]
        assert set(study.running()) == {c for c in study.curves if c.state == "running"}
        ended = [curve for curve in study.curves if curve.state in ("ended", "broken")]
        extra = sum(curve.state == "broken" or not curve.epochs for curve in ended)
        assert study.spent() == sum(curve.epochs for curve in study.curves) + extra


@sweeps
def test_promote_stops_those_that_cannot_pause_by_the_plain_rule(seed, objectives, seeds, workers):
    study = Simulated(seed, objectives, pauses=False, scheduler="promote", seeds=seeds, trials=20)
    for curve, reason in study.reports(workers):
        field = [other for other in study.curves if other.epochs >= curve.epochs]
        place = places([other.result(curve.epochs) for other in field])[field.index(curve)]
        assert bool(reason) == (curve.epochs in (1, 3, 9) and place >= max(len(field) // 4, 1))


@sweeps
def test_asha_stops_by_the_plain_rule(seed, objectives, seeds, workers):
    study, rungs, verdicts = (
        Simulated(seed, objectives, scheduler="asha", seeds=seeds, trials=30),
        {},
        {},
    )
    for curve, reason in study.reports(workers):
        rung, own = max(r for r in (1, 3, 9) if r <= curve.epochs), curve.result()
        if (key := (rung, curve.number // seeds)) not in verdicts:
            rivals = [r for r in rungs.setdefault(rung, []) if r.allowed >= own.allowed]
            verdicts[key] = any(
                r.score > own.score and np.greater_equal(r.others, own.others).all() for r in rivals
            ) and own.score < np.percentile([r.score for r in rivals], (1 - 1 / 3) * 100)
            rungs[rung].append(own)
        assert bool(reason) == verdicts[key]


@sweeps
def test_the_models_see_the_best_and_the_latest(seed, objectives, seeds, workers):
    study = Simulated(seed, objectives, scheduler="promote", seeds=seeds, trials=45)
    for _ in islice(study.reports(workers), seed % 70, None, 25):
        everyone = study.search.observations
        known = [seen for seen in everyone if seen.broken or seen.reached]
        start = everyone.index(known[-6]) if len(known) >= 6 else 0
        ranks = places([seen.result() for seen in everyone])
        best = sorted(sorted(range(start), key=ranks.__getitem__)[:3])
        surplus = [seen for seen in everyone[start:] if seen not in known][:-6]
        expected = [everyone[i] for i in best] + [s for s in everyone[start:] if s not in surplus]
        assert best_and_latest(study.search, 3, 6) == expected


def test_a_configuration_ranks_among_those_that_trained_as_long():
    curves = [[5], [1, 9, 9], [7, 7, 7], [3], []]
    known = [Observation({}, [Curve(0, scores, length=50)]) for scores in curves]
    known[-1].curves[0].state = "broken"
    ranks = np.array([1, 0, 1, 2, 4])
    assert gp.normal_scores(known) == pytest.approx(-ndtri((ranks + 0.5) / 5))


@pytest.mark.parametrize("kind", [standings, ByDominance])
@given(st.integers(0, 9999), st.integers(1, 3))
def test_standings_follow_any_changes(kind, seed, objectives):
    rng, ranked, results = random.Random(seed), kind(objectives), {}
    for many in (1, 50, 3, 3, 50, 1):
        changes = {}
        for number in rng.sample(range(60), many):
            score, *others = rng.choices([-math.inf, 0, 1, 2, math.inf], k=objectives)
            result = Result(rng.random() < 0.7, score, tuple(others))
            changes[number] = rng.choice([None, WORST, result, result, result])
        ranked.update(changes)
        results = {number: result for number, result in (results | changes).items() if result}
        assert list(map(ranked.place, results)) == places(list(results.values())).tolist()


def test_a_curve_forgets_the_epochs_that_are_trained_again():
    curve = Curve(0, [1, 5, 2])
    assert [curve.result(epoch).score for epoch in (1, 2, 3, 9)] == [1, 5, 5, 5]
    curve.record([0, 3], best=3, after=1)
    assert [curve.result(epoch).score for epoch in (1, 2, 3, None)] == [1, 1, 3, 3]


def calls_of(work):
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("objectives", [1, 2])
@pytest.mark.parametrize(
    ("scheduler", "pauses"), [("none", True), ("asha", True), ("promote", True), ("promote", False)]
)
def test_late_reports_take_no_more_calls_than_early_ones(scheduler, pauses, objectives):
    study = Simulated(0, objectives, pauses, 99, scheduler=scheduler, seeds=2, budget_epochs=10**6)
    reports = study.reports(workers=4)

    def calls_after(skipped):
        list(islice(reports, skipped))
        return calls_of(lambda: list(islice(reports, 300)))

    early = calls_after(200)
    assert calls_after(2500) < 1.4 * early


@sweeps
def test_the_disk_limit_takes_what_a_whole_ranking_would(tmp_path, seed, objectives, seeds, top):
    rng, by_point, removed = random.Random(seed), {}, set()
    names = ["a", "b", "c"][:objectives]
    objective = Objective.parse({"metric": names, "mode": "min", "require": ["a<8"]})
    settings = SweepConfig(seeds=seeds, keep_top=top)
    live = Expendable(by_point, objective, settings)

    def has_files(point):
        return point not in removed

    for count in rng.choices(range(3), k=40):
        point = rng.randrange(len(by_point) + 1) if rng.random() < 0.3 else len(by_point)
        by_point[point] = [trial(point * seeds + n, point, 0, seed=n) for n in range(seeds)]
        for each in by_point[point]:
            each.history[0] |= {name: rng.randrange(10) for name in names}
            status = rng.choice([None, "failed", "diverged", *["finished"] * 7])
            each.outcome = status and Outcome(status=status, time=0)
            each.folder = SimpleNamespace(path=tmp_path, has_checkpoints=partial(has_files, point))
        live.changed.add(point)
        leaderboard = rank(chain(*by_point.values()), objective)
        plain = expendable([ranked for ranked in leaderboard if ranked.settled], settings)
        expected = [ranked.trials[0].info.point for ranked in islice(plain, count)]
        going = islice(live.worst_first(lambda each: each.outcome), count)
        found = [trials[0].info.point for trials in going]
        assert found == expected
        removed.update(found)
