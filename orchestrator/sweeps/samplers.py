"""Proposes points. A proposal depends only on the seed and the trials so far, so nothing about
a searcher has to be saved for a resume."""

import math
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.config.objective import Objective
from orchestrator.config.space import Dimension, Point, Space
from orchestrator.seeds import derive_seed
from orchestrator.sweeps.ranking import Standing, rank
from orchestrator.trial.summary import Trial as SweepTrial

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial

_RANDOM_TRIES = 200
_TPE_TRIES = 3
_TPE_RANDOM_START = 8


def random_candidates(space: Space, seed: int, number: int) -> Iterator[Point]:
    """Candidates for point `number`, of which the first that is new is taken."""
    rng = random.Random(derive_seed(seed, "point", number))
    for _ in range(_RANDOM_TRIES):
        yield space.sample(rng)
    if space.finite:
        yield from space.points()


def tpe_candidates(
    space: Space, seed: int, number: int, trials: list[SweepTrial], objective: Objective
) -> Iterator[Point]:
    """Starts with the points that random search would try."""
    if number >= _TPE_RANDOM_START:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(
            seed=derive_seed(seed, "tpe", number) % 2**32, n_startup_trials=1, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        searched = [trial for trial in trials if not trial.info.confirms]
        standings = sorted(rank(searched, objective), key=lambda s: s.trials[0].info.point)
        study.add_trials(_as_optuna_trial(standing, space, objective) for standing in standings)
        for _ in range(_TPE_TRIES):
            yield _ask(study.ask(), space)
    yield from random_candidates(space, seed, number)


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


def _distribution(dimension: Dimension) -> "BaseDistribution":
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


def _as_optuna_trial(standing: Standing, space: Space, objective: Objective) -> "FrozenTrial":
    """A pruned configuration counts with the score that it had reached."""
    from optuna.trial import TrialState, create_trial

    point = standing.trials[0].info.params
    present = [dimension for dimension in space.dimensions if dimension.key in point]
    score = objective.sign * standing.search.mean if standing.search else -math.inf
    return create_trial(
        state=TrialState.COMPLETE if standing.settled else TrialState.RUNNING,
        value=score if standing.settled else None,
        params={
            d.key: d.choices.index(point[d.key]) if d.choices else point[d.key] for d in present
        },
        distributions={dimension.key: _distribution(dimension) for dimension in present},
    )
