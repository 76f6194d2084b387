"""A run as its folder describes it: its history, its outcome and its score."""

import math
from dataclasses import dataclass
from typing import Self

from orchestrator.config.objective import PARAMETERS, Objective
from orchestrator.config.space import Point
from orchestrator.errors import DamagedRecord
from orchestrator.store import damage
from orchestrator.store.paths import read_many
from orchestrator.store.runs import (
    Cause,
    EpochLine,
    Outcome,
    RunFolder,
    RunRecord,
    TrialInfo,
    metrics_of,
)
from orchestrator.store.sweeps import SweepFolder


@dataclass
class StoredRun:
    folder: RunFolder
    record: RunRecord
    history: list[EpochLine]
    outcome: Outcome | None

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        # The outcome first: a run that has ended has all of its history.
        outcome = folder.outcome()
        return cls(folder, folder.record(), folder.history(outcome), outcome)

    @classmethod
    def read_all(cls, sweep: SweepFolder) -> list["StoredRun"]:
        """Oldest first. One that cannot be read is named and left out."""

        def read(folder: RunFolder) -> StoredRun | None:
            try:
                return cls.read(folder)
            except DamagedRecord as error:
                text = f"{error.fault}. Its trial is left out, and `resume` trains another."
                damage.note(error.path, text, lambda: sweep.set_aside(folder))
                return None

        ended, folders = sweep.outcome(), sweep.trials()
        trials = [trial for trial in read_many(read, folders, sweep.path) if trial]
        if ended and (gone := ended.trials - len(folders)) > 0:
            text = f"has lost {gone} of its {ended.trials} trials. `resume` trains others."
            damage.note(sweep.trials_path, text)
        begun = max((trial.info.number + 1 for trial in trials), default=0)
        if not ended and begun > len(folders) and not sweep.is_owned():
            text = f"has lost {begun - len(folders)} of its trials. `resume` trains others."
            damage.note(sweep.trials_path, text)
        for trial in (trial for trial in trials if ended and trial.outcome is None):
            # A trial can also be resumed on its own, under its sweep's lock.
            if not ((path := trial.folder.path / Outcome.FILE).is_file() or sweep.is_owned()):
                damage.note(path, f"is missing from a sweep that has ended. {Outcome.IF_LOST}")
        return sorted(trials, key=lambda trial: trial.info.number)

    @property
    def info(self) -> TrialInfo:
        assert self.record.trial is not None
        return self.record.trial

    @property
    def best_epoch(self) -> int | None:
        return self.history[-1]["best_epoch"] if self.history else None

    @property
    def constants(self) -> dict[str, float | None]:
        """What counts as a metric, and is the same in every epoch."""
        return {} if self.record.parameters is None else {PARAMETERS: self.record.parameters}

    @property
    def metrics(self) -> dict[str, float | None]:
        """Those of the best epoch, and those that were computed at the end."""
        best = metrics_of(self.history[self.best_epoch - 1]) if self.best_epoch else {}
        return (best and self.constants | best) | (self.outcome.metrics if self.outcome else {})

    @property
    def cause(self) -> Cause | None:
        return self.outcome.cause if self.outcome else None

    @property
    def broken(self) -> bool:
        return self.outcome is not None and self.outcome.status in ("diverged", "failed")

    @property
    def cut_short(self) -> bool:
        """It has not ended, or the sweep stopped it: its score is only a lower bound."""
        if self.outcome is None:
            return True
        by_itself = self.cause in (Cause.PATIENCE, Cause.PAST_EPOCHS)
        return self.outcome.status == "stopped" and not by_itself

    def params_at(self, epoch: float) -> Point:
        """The swept values that trained this epoch."""
        earlier = [exploit for exploit in self.info.exploits if exploit.epoch < epoch]
        return earlier[-1].params if earlier else self.info.params

    @property
    def params(self) -> Point:
        return self.params_at(self.best_epoch or 0)

    def score(self, objective: Objective) -> float:
        return -math.inf if self.broken else objective.score(self.metrics)
