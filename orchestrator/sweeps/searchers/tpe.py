"""`sweep.search=tpe`: Optuna's tree-structured Parzen estimator."""

import math
from collections.abc import Iterator
from typing import Any

from orchestrator.config.space import Dimension, Point, Space
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.searchers import SEARCHERS, Result, Search, Searcher
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.standings import best_and_latest

_TRIES = 3
_RANDOM_START = 8
# Of a longer history it sees the best and the latest, so that each proposal costs the same.
_BEST, _LATEST = 40, 120


@SEARCHERS.register("tpe")
class Tpe(Searcher):
    def propose(self, search: Search) -> Iterator[Point]:
        if (number := len(search.observations)) >= _RANDOM_START:
            from optuna.samplers import TPESampler

            seed = derive_seed(search.seed, "tpe", number) % 2**32
            study = new_study(TPESampler(seed=seed, n_startup_trials=1, constant_liar=True), search)
            for seen in best_and_latest(search, _BEST, _LATEST):
                study.add_trial(
                    as_trial(seen.params, None if seen.pending else seen.result(), search)
                )
            for _ in range(_TRIES):
                yield ask(study.ask(), search.space)
        yield from Random().propose(search)


def new_study(sampler: Any, search: Search) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(directions=["maximize"] * search.objectives, sampler=sampler)


def _by_value(dimension: Dimension, sampler: Any) -> bool:
    """A sampler may have been given values. One that models an order gets positions instead.

    So do lists and mappings, which Optuna does not take.
    """
    from optuna import samplers

    modelling = samplers.TPESampler, samplers.GPSampler, samplers.CmaEsSampler, samplers.QMCSampler
    return not isinstance(sampler, modelling) and all(
        isinstance(choice, str | int | float | None) for choice in dimension.choices or ()
    )


def ask(trial: Any, space: Space) -> Point:
    def choose(dimension: Dimension) -> Any:
        key, choices = dimension.key, dimension.choices
        if choices is None:
            if dimension.integer:
                low, high = int(dimension.low), int(dimension.high)
                return trial.suggest_int(key, low, high, log=dimension.log)
            return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)
        if _by_value(dimension, trial.study.sampler):
            return choices[choices.index(trial.suggest_categorical(key, choices))]
        if dimension.ordered:
            return choices[trial.suggest_int(key, 0, len(choices) - 1)]
        return choices[trial.suggest_categorical(key, list(range(len(choices))))]

    return space.draw(choose)


def _distribution(dimension: Dimension, by_value: bool) -> Any:
    from optuna import distributions

    if dimension.choices is None:
        if dimension.integer:
            low, high = int(dimension.low), int(dimension.high)
            return distributions.IntDistribution(low, high, dimension.log)
        return distributions.FloatDistribution(dimension.low, dimension.high, dimension.log)
    if by_value:
        return distributions.CategoricalDistribution(dimension.choices)
    if dimension.ordered:
        return distributions.IntDistribution(0, len(dimension.choices) - 1)
    return distributions.CategoricalDistribution(list(range(len(dimension.choices))))


def as_values(result: Result, search: Search) -> list[float]:
    return [result.score, *result.others] if result.allowed else [-math.inf] * search.objectives


def as_trial(point: Point, result: Result | None, search: Search, sampler: Any = None) -> Any:
    """A pruned configuration counts with the result that it had reached, and None is pending."""
    from optuna.trial import TrialState, create_trial

    present = [d for d in search.space.dimensions if d.key in point and d.holds(point[d.key])]
    as_given = {d.key for d in present if sampler and _by_value(d, sampler)}
    return create_trial(
        state=TrialState.COMPLETE if result else TrialState.RUNNING,
        values=result and as_values(result, search),
        params={
            d.key: d.choices.index(point[d.key])
            if d.choices and d.key not in as_given
            else point[d.key]
            for d in present
        },
        distributions={d.key: _distribution(d, d.key in as_given) for d in present},
    )
