"""`sweep.search=tpe`: Optuna's tree-structured Parzen estimator."""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.space import Dimension, Point, Space
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, Searcher
from orchestrator.sweeps.searchers.random import Random

_TRIES = 3
_RANDOM_START = 8


@SEARCHERS.register("tpe")
class Tpe(Searcher):
    def propose(self, search: Search) -> Iterator[Point]:
        if (number := len(search.observations)) >= _RANDOM_START:
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
            seed = derive_seed(search.seed, "tpe", number) % 2**32
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, constant_liar=True)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(_as_trial(seen, search.space) for seen in search.observations)
            for _ in range(_TRIES):
                yield _ask(study.ask(), search.space)
        yield from Random().propose(search)


def _ask(trial: Any, space: Space) -> Point:
    def choose(dimension: Dimension) -> Any:
        key, choices = dimension.key, dimension.choices
        if choices is None:
            if dimension.integer:
                low, high = int(dimension.low), int(dimension.high)
                return trial.suggest_int(key, low, high, log=dimension.log)
            return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)
        if dimension.ordered:
            return choices[trial.suggest_int(key, 0, len(choices) - 1)]
        return choices[trial.suggest_categorical(key, list(range(len(choices))))]

    return space.draw(choose)


def _distribution(dimension: Dimension) -> Any:
    """Choices go by position, since Optuna takes no lists or mappings as values."""
    from optuna import distributions

    if dimension.choices is None:
        if dimension.integer:
            low, high = int(dimension.low), int(dimension.high)
            return distributions.IntDistribution(low, high, dimension.log)
        return distributions.FloatDistribution(dimension.low, dimension.high, dimension.log)
    if dimension.ordered:
        return distributions.IntDistribution(0, len(dimension.choices) - 1)
    return distributions.CategoricalDistribution(list(range(len(dimension.choices))))


def _as_trial(seen: Observation, space: Space) -> Any:
    """A pruned configuration counts with the score that it had reached."""
    from optuna.trial import TrialState, create_trial

    point = seen.params
    present = [dimension for dimension in space.dimensions if dimension.key in point]
    return create_trial(
        state=TrialState.RUNNING if seen.pending else TrialState.COMPLETE,
        value=None if seen.pending else seen.score,
        params={
            d.key: d.choices.index(point[d.key]) if d.choices else point[d.key] for d in present
        },
        distributions={dimension.key: _distribution(dimension) for dimension in present},
    )
