"""`sweep.scheduler=asha`: asynchronous successive halving, with the rule of Ray Tune's."""

import numpy as np

from orchestrator.sweeps.schedulers import SCHEDULERS, Pool, Scheduler
from orchestrator.sweeps.searchers import Curve


@SCHEDULERS.register("asha")
class Asha(Scheduler):
    STOPS = True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._rungs: dict[int, dict[Curve, float]] = {}

    def stops(self, curve: Curve, epoch: int) -> str | None:
        settings = self.pool.settings.asha
        rung = settings.grace_epochs
        while rung * settings.reduction <= epoch:
            rung *= settings.reduction
        scores = self._rungs.setdefault(rung, {})
        if epoch < rung or curve in scores:
            return None
        earlier = list(scores.values())
        # An infinite score would turn the rung's percentile into NaN.
        scores[curve] = score = max(-1e300, *curve.scores[:epoch])
        behind = earlier and score < np.percentile(earlier, (1 - 1 / settings.reduction) * 100)
        return "pruned by ASHA" if behind else None
