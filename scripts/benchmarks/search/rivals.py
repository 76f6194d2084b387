"""Optuna's samplers and pruners, with their default settings."""

import math

import optuna
from optuna import distributions, pruners, samplers

from .tasks import EPOCHS, Trainer

SAMPLERS = {"random": samplers.RandomSampler, "TPE": samplers.TPESampler, "GP": samplers.GPSampler}
# Each with the epochs at which it decides. Reports in between would only cost time.
PRUNERS = {
    "halving": (lambda: pruners.SuccessiveHalvingPruner(min_resource=1), (1, 4, 16)),
    "Hyperband": (lambda: pruners.HyperbandPruner(max_resource=EPOCHS), (1, 3, 9, 27)),
}


def run_optuna(trainer: Trainer, sampler: str, pruner: str, budget: int, seed: int) -> None:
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
