"""`sweep.scheduler=asha`: asynchronous successive halving, with the rule of Ray Tune's."""

from collections.abc import Container

import numpy as np

from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.sweeps.schedulers import SCHEDULERS, Scheduler, StudyState
from orchestrator.sweeps.searchers import Curve, Result


@SCHEDULERS.register("asha")
class Asha(Scheduler):
    STOPS = True

    def __init__(self, study: StudyState) -> None:
        super().__init__(study)
        self._rungs: dict[tuple[int, int], list[Result]] = {}
        self._verdicts: dict[tuple[int, int, Curve], str | None] = {}

    @classmethod
    def check(cls, settings: SweepConfig, objectives: int) -> None:
        if settings.folds:
            raise BadInput(
                "sweep: scheduler=asha judges each trial alone, so it would stop the hard folds of "
                "good configurations. With sweep.folds, use sweep.scheduler=promote."
            )

    def rungs(self, length: int) -> Container[int]:
        settings = self.study.settings.asha
        return {settings.grace_epochs * settings.reduction**n for n in range(length.bit_length())}

    def stops(self, curve: Curve, epoch: int) -> str | None:
        # Only a later trial may show that the first report was no epoch, so both counts are kept.
        verdicts = [self._judge(curve, epoch, untrained) for untrained in (0, 1)]
        return verdicts[self.study.untrained_reports(curve)]

    def _judge(self, curve: Curve, epoch: int, untrained: int) -> str | None:
        if untrained and curve.starts_untrained is False:
            return None
        settings, trained = self.study.settings.asha, epoch - untrained
        rung = settings.grace_epochs
        while rung * settings.reduction <= trained:
            rung *= settings.reduction
        if trained < rung:
            return None
        # The first seed to arrive decides for all, or their mean would mix early and late scores.
        if (key := (rung, untrained, self._first_seed(curve))) not in self._verdicts:
            results = self._rungs.setdefault((rung, untrained), [])
            self._verdicts[key] = self._verdict(curve.result(epoch), results)
            results.append(curve.result(epoch))
        return self._verdicts[key]

    def _first_seed(self, curve: Curve) -> Curve:
        observations = self.study.search.observations if self.study.settings.seeds > 1 else []
        return next((o.curves[0] for o in reversed(observations) if curve in o.curves), curve)

    def _verdict(self, own: Result, earlier: list[Result]) -> str | None:
        settings = self.study.settings.asha
        rivals = [result for result in earlier if result.allowed >= own.allowed]
        if own.others and not any(_dominates(rival, own) for rival in rivals):
            return None
        # An infinite score would turn the rung's percentile into NaN.
        scores, share = np.maximum([r.score for r in rivals], -1e300), 1 - 1 / settings.reduction
        behind = rivals and max(own.score, -1e300) < np.percentile(scores, share * 100)
        return "pruned by ASHA" if behind else None


def _dominates(first: Result, second: Result) -> bool:
    pairs = zip(first.others, second.others, strict=True)
    return first.score > second.score and all(ours >= theirs for ours, theirs in pairs)
