"""`sweep.scheduler=asha`: asynchronous successive halving, with the rule of Ray Tune's."""

import operator
from bisect import insort
from collections.abc import Container

from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.sweeps.schedulers import SCHEDULERS, Scheduler, StudyState
from orchestrator.sweeps.searchers import Curve, Result

# An infinite score would turn the rung's percentile into NaN.
_LOWEST = -1e300


class _Rivals:
    """The results that came to a rung earlier."""

    def __init__(self) -> None:
        self._scores: list[float] = []
        # Of several objectives: those that no other is as good as in all.
        self._front: list[Result] = []

    def add(self, result: Result) -> None:
        insort(self._scores, max(result.score, _LOWEST))
        if result.others and not any(_covers(rival, result) for rival in self._front):
            self._front = [result, *(r for r in self._front if not _covers(result, r))]

    def beat(self, own: Result, reduction: int) -> bool:
        dominating = (r for r in self._front if r.score > own.score and _covers(r, own))
        if not self._scores or (own.others and not any(dominating)):
            return False
        return max(own.score, _LOWEST) < self._percentile((1 - 1 / reduction) * 100)

    def _percentile(self, percent: float) -> float:
        """NumPy's, down to the rounding, without its pass over all scores."""
        below, part = divmod((len(self._scores) - 1) * (percent / 100), 1)
        pair = self._scores[int(below) : int(below) + 2]
        gap = pair[-1] - pair[0]
        return pair[0] + gap * part if part < 0.5 else pair[-1] - gap * (1 - part)


def _covers(first: Result, second: Result) -> bool:
    return first.score >= second.score and all(map(operator.ge, first.others, second.others))


@SCHEDULERS.register("asha")
class Asha(Scheduler):
    STOPS = True

    def __init__(self, study: StudyState) -> None:
        super().__init__(study)
        # For each rung: the rivals of a result that breaks a requirement, and of one that does not.
        self._rungs: dict[tuple[int, int], tuple[_Rivals, _Rivals]] = {}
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
        verdict = verdicts[self.study.untrained_reports(curve)]
        return None if self.study.is_baseline(curve) else verdict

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
            own = curve.result(epoch)
            everyone, allowed = self._rungs.setdefault((rung, untrained), (_Rivals(), _Rivals()))
            behind = (allowed if own.allowed else everyone).beat(own, settings.reduction)
            self._verdicts[key] = "pruned by ASHA" if behind else None
            everyone.add(own)
            if own.allowed:
                allowed.add(own)
        return self._verdicts[key]

    def _first_seed(self, curve: Curve) -> Curve:
        seen = self.study.observation_of.get(curve) if self.study.settings.seeds > 1 else None
        return seen.curves[0] if seen else curve
