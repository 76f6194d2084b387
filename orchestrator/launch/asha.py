"""Ray Tune's ASHA rule, applied to runs instead of Tune trials.

A Tune trial may hold several runs, and `Tuner.restore` forgets the rungs. So the rule is fed
directly, and a resume feeds it the saved history again.
"""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from orchestrator.config.sweep import AshaConfig


class Asha:
    def __init__(self, config: AshaConfig) -> None:
        self._rule: Any = ASHAScheduler(
            time_attr="epoch",
            metric="score",
            mode="max",
            # Each trial ends by its own train.epochs, so this only has to leave room for all rungs.
            max_t=config.grace_epochs * 10**9,
            grace_period=config.grace_epochs,
            reduction_factor=config.reduction,
            stop_last_trials=False,
        )
        self._seen: dict[str, int] = {}

    def prunes(self, run: str, epoch: int, score: float) -> bool:
        """Takes each run's epochs in order. One that it has seen before changes nothing."""
        trial = SimpleNamespace(trial_id=run)
        if run not in self._seen:
            self._rule.on_trial_add(None, trial)
        elif epoch <= self._seen[run]:
            return False
        self._seen[run] = epoch
        # An infinite score would turn the rung's percentile into NaN.
        result = {"epoch": epoch, "score": max(score, -1e300)}
        return bool(self._rule.on_trial_result(None, trial, result) == TrialScheduler.STOP)
