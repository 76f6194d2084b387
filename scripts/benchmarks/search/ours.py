"""Drives the product's own searchers and schedulers, as a sweep's driver does."""

import heapq
import math
import random

from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.schedulers import SCHEDULERS, StudyState
from orchestrator.sweeps.searchers import Curve, Observation
from orchestrator.sweeps.searchers.choosing import searcher_of

from .tasks import EPOCHS, Trainer, space_of


class Replay(StudyState):
    """Its workers train on a simulated clock, and pausing costs them nothing."""

    def __init__(self, trainer: Trainer, settings: SweepConfig, guess=None, workers=1) -> None:
        super().__init__(space_of(trainer.task.dimensions, guess), settings, EPOCHS)
        self._trainer, self._losses, self.clock.workers = trainer, {}, workers
        # When each running trial's next epoch ends.
        self._busy, self.now = [], 0.0
        # Without it, the sweep knows only the mean pace of all epochs.
        self.tells_seconds = True

    def _create(self, params):
        curve = Curve(len(self._losses), length=EPOCHS)
        self._losses[curve] = self._trainer.start(params)
        return [curve]

    def run(self, scheduler) -> None:
        limit = self.clock.seconds_left = 60 * (self.settings.max_minutes or math.inf)
        while True:
            while len(self._busy) < self.clock.workers and (chosen := scheduler.next_trials()):
                (curve,) = chosen.curves
                curve.state, curve.until = "running", chosen.until
                self._begin_epoch(curve)
            if not self._busy or self._busy[0][0] > limit:
                return
            self.now, _, curve = heapq.heappop(self._busy)
            self.clock.seconds_left = limit - self.now
            self.end_epoch(curve)
            if curve.state != "running":
                continue
            if curve.epochs == EPOCHS or scheduler.stops(curve, curve.epochs):
                curve.state = "ended"
            elif curve.can_pause and curve.epochs == curve.until:
                curve.state = "waiting"
            else:
                self._begin_epoch(curve)

    def _begin_epoch(self, curve) -> None:
        if self.unspent() <= len(self._busy):
            curve.state = "ended"
        else:
            heapq.heappush(self._busy, (self.now + self._seconds(curve), curve.number, curve))

    def end_epoch(self, curve) -> None:
        if math.isnan(loss := next(self._losses[curve])):
            curve.state = "broken"
            return
        curve.record([-loss], max(curve.best, -loss), after=curve.epochs)
        seconds = self._seconds(curve) * self.tells_seconds
        curve.seconds += seconds
        self.clock.count(self.now, seconds)

    def _seconds(self, curve) -> float:
        return self._trainer.task.seconds(self.observation_of[curve].params)


def replay_of(trainer, seed, guess=None, workers=1, **limit) -> Replay:
    settings = SweepConfig(search="auto", seed=seed, **limit)
    rule = SCHEDULERS.named(searcher_of(settings).SCHEDULER, "sweep.scheduler")
    return Replay(trainer, rule.fitted(settings, EPOCHS), guess, workers)


def finish(study: Replay) -> list[Observation]:
    """Returns the observations, from which a later search can start warm."""
    study.run(SCHEDULERS.named(study.searcher.SCHEDULER, "sweep.scheduler")(study))
    return [seen for seen in study.search.observations if seen.broken or seen.reached]


def run_ours(trainer, budget, seed, guess=None, workers=1, earlier=()):
    study = replay_of(trainer, seed, guess, workers, budget_epochs=budget)
    study.search.earlier = list(earlier)
    return finish(study)


def run_ours_in_time(trainer, budget, seed, guess=None, workers=1, tells_seconds=True):
    """The budget is in seconds, which the workers share."""
    study = replay_of(trainer, seed, guess, workers, max_minutes=budget / workers / 60)
    study.tells_seconds = tells_seconds
    finish(study)


def shuffled(observations, seed):
    """The same points and curves, paired at random."""
    curves = [seen.curves for seen in observations]
    random.Random(seed).shuffle(curves)
    return [Observation(seen.params, own) for seen, own in zip(observations, curves, strict=True)]
