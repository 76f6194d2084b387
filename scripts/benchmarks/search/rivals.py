"""Optuna's and Syne Tune's methods, with their default settings, and a rule of thumb."""

import logging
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


def run_cqr(trainer: Trainer, budget: int, seed: int, guess) -> None:
    """Conformal quantile regression (Salinas and others), with halving."""
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    def domain(d):
        if d.integer:
            kind = config_space.lograndint if d.log else config_space.randint
            return kind(int(d.low), int(d.high))
        return (config_space.loguniform if d.log else config_space.uniform)(d.low, d.high)

    logging.getLogger("syne_tune").setLevel(logging.ERROR)
    np.random.seed(seed)  # Its surrogate draws from the global generator too.
    space = {d.key: domain(d) for d in trainer.task.dimensions}
    scheduler = ASHACQR(
        space, "loss", "epoch", EPOCHS, random_seed=seed, points_to_evaluate=[guess]
    )
    number = 0
    while len(trainer.losses) < budget:
        trial, best = Trial(number := number + 1, scheduler.suggest().config, None), math.inf
        scheduler.on_trial_add(trial)
        for epoch, loss in enumerate(trainer.start(trial.config), 1):
            if math.isnan(loss):
                scheduler.on_trial_error(trial)
                break
            best = min(best, loss)
            if scheduler.on_trial_result(trial, {"loss": best, "epoch": epoch}) == "STOP":
                break


def run_best_three(trainer: Trainer, budget: int, seed: int, guess) -> None:
    """One epoch each, and then the best three to their end."""
    rng, count = random.Random(seed), budget - 3 * (EPOCHS - 1)
    points = [guess, *(trainer.task.space.sample(rng) for _ in range(count - 1))]
    curves = list(map(trainer.start, points))
    for curve in sorted(curves, key=lambda curve: np.nan_to_num(next(curve), nan=np.inf))[:3]:
        list(curve)
