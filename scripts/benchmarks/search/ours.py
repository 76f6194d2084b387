"""Drives the product's own searchers and schedulers, as a sweep with one worker does."""

import math
import random
from unittest import mock

from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.schedulers import SCHEDULERS, StudyState
from orchestrator.sweeps.searchers import Curve, Observation, gp
from orchestrator.sweeps.searchers.choosing import searcher_of

from .tasks import EPOCHS, Trainer, space_of


class Replay(StudyState):
    def __init__(self, trainer: Trainer, settings: SweepConfig, guess=None) -> None:
        super().__init__(space_of(trainer.task.dimensions, guess), settings, EPOCHS)
        self._trainer, self._losses = trainer, {}

    def _create(self, params):
        curve = Curve(len(self._losses), length=EPOCHS)
        self._losses[curve] = self._trainer.start(params)
        return [curve]

    def train(self, curve, until, stops=lambda curve, epoch: None):
        while curve.state == "waiting" and curve.epochs != until and self.unspent() > 0:
            if math.isnan(loss := next(self._losses[curve])):
                curve.state = "broken"
                return
            curve.record([-loss], max(curve.best, -loss), after=curve.epochs)
            if stops(curve, curve.epochs) or curve.epochs == EPOCHS:
                curve.state = "ended"


def run_ours(trainer, search, scheduler, budget, seed, earlier=(), guess=None):
    """Returns the observations, from which a later search can start warm."""
    settings = SweepConfig(search=search, budget_epochs=budget, seed=seed)
    rule = SCHEDULERS.named(scheduler or searcher_of(settings).SCHEDULER, "sweep.scheduler")
    study = Replay(trainer, rule.fitted(settings, EPOCHS), guess)
    study.search.earlier = list(earlier)
    deciding = rule(study)
    while study.unspent() > 0 and (chosen := deciding.next_trials()):
        for curve in chosen.curves:
            study.train(curve, chosen.until, deciding.stops)
    return [seen for seen in study.search.observations if seen.broken or seen.reached]


def run_without_near_draws(trainer, budget, seed, guess):
    with mock.patch.object(gp, "_near_good_points", lambda search: ()):
        run_ours(trainer, "auto", None, budget, seed, guess=guess)


def shuffled(observations, seed):
    """The same points and curves, paired at random."""
    curves = [seen.curves for seen in observations]
    random.Random(seed).shuffle(curves)
    return [Observation(seen.params, own) for seen, own in zip(observations, curves, strict=True)]
