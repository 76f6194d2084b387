"""Optuna's samplers and pruners, with their default settings, and a rule of thumb."""

import math
import random

import numpy as np
import optuna
from optuna import distributions, pruners, samplers

from .tasks import EPOCHS, Trainer

SAMPLERS = {"random": samplers.RandomSampler, "TPE": samplers.TPESampler, "GP": samplers.GPSampler}
# Each with the epochs at which it decides. Reports in between would only cost time.
PRUNERS = {
    "halving": (lambda: pruners.SuccessiveHalvingPruner(min_resource=1), (1, 4, 16)),
    "Hyperband": (lambda: pruners.HyperbandPruner(max_resource=EPOCHS), (1, 3, 9, 27)),
}


def run_optuna(
    trainer: Trainer, sampler: str, pruner: str, budget: int, seed: int, guess=None
) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    make_pruner, rungs = PRUNERS[pruner]
    # The study's name fixes Hyperband's brackets.
    study = optuna.create_study(
        study_name=str(seed), sampler=SAMPLERS[sampler](seed=seed), pruner=make_pruner()
    )
    space = {
        d.key: distributions.IntDistribution(int(d.low), int(d.high), d.log)
        if d.integer
        else distributions.FloatDistribution(d.low, d.high, d.log)
        for d in trainer.task.dimensions
    }
    if guess:
        study.enqueue_trial(guess)
    while len(trainer.losses) < budget:
        trial, best = study.ask(space), math.inf
        for epoch, loss in enumerate(trainer.start(trial.params), 1):
            best = min(best, loss)
            if epoch in rungs:
                trial.report(best, epoch)
            if math.isnan(loss) or (epoch in rungs and trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, best)


def run_best_three(trainer: Trainer, budget: int, seed: int, guess) -> None:
    """One epoch each, and then the best three to their end."""
    rng, count = random.Random(seed), budget - 3 * (EPOCHS - 1)
    points = [guess, *(trainer.task.space.sample(rng) for _ in range(count - 1))]
    curves = list(map(trainer.start, points))
    for curve in sorted(curves, key=lambda curve: np.nan_to_num(next(curve), nan=np.inf))[:3]:
        list(curve)
