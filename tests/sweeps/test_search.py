import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import Outcome, TrialInfo
from orchestrator.sweeps.analysis.ranking import Estimate, rank, winner
from orchestrator.sweeps.analysis.verdict import verdict


def trial(number, point, score, params=None, seed=None):
    info = TrialInfo(sweep="s", number=number, point=point, params=params or {})
    line = {"epoch": 1, "best_epoch": 1, "neg_loss": score}
    record = SimpleNamespace(
        trial=info, parameters=None, config={"seed": number if seed is None else seed}
    )
    return StoredRun(None, record, [line], Outcome(status="finished", time=0))


@given(st.integers(1, 50), st.integers(1, 1000), st.booleans(), st.booleans(), st.integers(0, 99))
def test_samples_stay_inside_their_interval(low, span, log, integer, seed):
    dimension = Dimension(key="x", low=low, high=low + span, log=log, integer=integer)
    value = dimension.sample(random.Random(seed))
    assert low <= value <= low + span
    assert isinstance(value, int) == integer


@given(st.integers(0, 999), st.floats(0, 3))
def test_without_shared_seeds_the_verdict_is_welchs_test(seed, gap):
    rng = random.Random(seed)
    groups = [[rng.gauss(mean, spread) for _ in range(4)] for mean, spread in ((gap, 1), (0, 0.3))]
    trials = [trial(4 * p + n, p, s) for p, group in enumerate(groups) for n, s in enumerate(group)]
    significant = stats.ttest_ind(*groups, equal_var=False).pvalue < 0.05
    assert ("beats" in verdict(rank(trials, Objective()), Objective())) == significant


@given(st.integers(0, 999), st.floats(0, 1))
def test_shared_seeds_are_compared_in_pairs(seed, gap):
    rng = random.Random(seed)
    luck = [rng.gauss(0, 5) for _ in range(4)]
    groups = [[mean + of_seed + rng.gauss(0, 0.2) for of_seed in luck] for mean in (gap, 0)]
    trials = [
        trial(4 * point + n, point, score, seed=n)
        for point, group in enumerate(groups)
        for n, score in enumerate(group)
    ]
    significant = stats.ttest_rel(*groups).pvalue < 0.05
    assert ("beats" in verdict(rank(trials, Objective()), Objective())) == significant


@pytest.mark.parametrize(("on_the_easy_seed", "first"), [(4, 0), (6, 1)])
def test_one_easy_seed_does_not_win_against_a_mean_over_all(on_the_easy_seed, first):
    trials = [trial(n, 0, score, seed=n) for n, score in enumerate([5, 0, 0])]
    trials.append(trial(3, 1, on_the_easy_seed, seed=0))
    assert rank(trials, Objective())[0].trials[0].info.point == first


def test_a_swept_seed_is_not_taken_for_a_setting():
    scores = {("steady", 1): 5.0, ("steady", 2): 6.0, ("lucky", 1): 9.0, ("lucky", 2): 0.0}
    trials = [
        trial(n, n, score, {"kind": kind, "seed": seed})
        for n, ((kind, seed), score) in enumerate(scores.items())
    ]
    text = verdict(rank(trials, Objective()), Objective())
    assert "luckiest seed" in text
    assert "5.5 ± 6.4, for kind=steady" in text


def test_the_seeds_of_a_fold_count_once():
    def config(point, gains):
        trials = [
            trial(100 * point + 10 * fold + seed, point, gain + seed / 1e3, seed=seed)
            for fold, gain in enumerate(gains)
            for seed in range(5)
        ]
        for each in trials:
            each.record.trial = each.info.model_copy(update={"fold": each.info.number // 10 % 10})
        return trials

    leaderboard = rank(config(0, [1.0, 2.0, 4.0]) + config(1, [0.0, 0.0, 0.0]), Objective())
    low, high = stats.ttest_1samp([1.0, 2.0, 4.0], 0).confidence_interval()
    assert leaderboard[0].search.margin == pytest.approx((high - low) / 2)
    text = verdict(leaderboard, Objective())
    assert "cannot be told from" in text and "paired over 3 folds" in text


def test_a_sweep_that_kept_its_worst_epochs_has_no_winner():
    objective, trials = Objective(metric="val_ppl"), [trial(n, n, 0) for n in range(2)]
    for each in trials:
        each.history = [{"epoch": n, "best_epoch": 1, "val_ppl": 9 - n} for n in (1, 2)]
        each.record.format_version = 1
    leaderboard = rank(trials, objective)
    assert winner(leaderboard, objective) is None
    assert verdict(leaderboard, objective).startswith("There is no winner: this sweep was stored")


def test_the_interval_is_students():
    values = [1.0, 2.0, 4.0]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert Estimate(values).margin == pytest.approx((high - low) / 2)
