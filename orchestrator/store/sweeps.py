"""A sweep's folder: its record, and a run folder per trial."""

import hashlib
import os
from typing import Any, Self

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import move_away
from orchestrator.store.folders import Folder, FolderOutcome, FolderRecord
from orchestrator.store.paths import AnyPath
from orchestrator.store.records import Part, Record
from orchestrator.store.runs import RunFolder, RunRecord


class Fusion(Part):
    """What `sweep.fuse` decided when the sweep began."""

    # The most trials in one stacked model; 1 is no fusion.
    width: int = 1
    reason: str = ""
    # How many configurations a searcher that learns may be asked for at once.
    batch: int = 1


class SweepRecord(FolderRecord):
    FILE = "sweep.json"

    # Everything needed to propose more trials, so that a resume reads none of the user's YAML.
    space: list[dict[str, Any]]
    template: dict[str, Any]
    fusion: Fusion = Fusion()
    # What a resume was still passing on to the trials when it was killed.
    pending_changes: dict[str, Any] = {}
    # Wall time so far, across resumes.
    seconds: float = 0.0


class EarlierPoint(Part):
    # Under this sweep's keys, as far as the earlier one had them.
    params: dict[str, Any]
    # Each trial's score after each epoch, with null where it was not finite. Empty if it broke.
    curves: list[list[float | None]]


class EarlierSweep(Part):
    path: str
    points: list[EarlierPoint]


class WarmStart(Record):
    """What the sweeps in `sweep.warm_start` had found when this one began. They may go later."""

    FILE = "warm_start.json"
    HAS_SPARE = True

    sweeps: list[EarlierSweep] = []


class SweepOutcome(FolderOutcome):
    best: str | None
    best_params: dict[str, Any]
    best_metrics: dict[str, float | None]
    verdict: str
    # How many it had, so that a missing one is noticed.
    trials: int = 0


class SweepFolder(Folder):
    @classmethod
    def create(
        cls,
        parent: AnyPath,
        record: SweepRecord,
        files: dict[str, str],
        starts: dict[str, Checkpoint],
        code: dict[str, Any] | None = None,
        warm_start: WarmStart | None = None,
    ) -> Self:
        with cls.staged(parent, record, files, code) as staged:
            if warm_start:
                warm_start.write(staged.path)
            for reload, checkpoint in starts.items():
                checkpoint.copy_to(staged.start_path(reload))
        return cls(parent / record.id)

    @property
    def trials_path(self) -> AnyPath:
        return self.path / "trials"

    def start_path(self, reload: str) -> AnyPath:
        """The sweep's own copy of a checkpoint that its trials reload."""
        return self.path / "starts" / hashlib.sha256(os.fsencode(reload)).hexdigest()[:16]

    def record(self) -> SweepRecord:
        return SweepRecord.read(self.path)

    def outcome(self) -> SweepOutcome | None:
        return SweepOutcome.read_if_present(self.path)

    def trials(self) -> list[RunFolder]:
        """In no particular order."""
        return list(map(RunFolder, RunRecord.folders_in(self.trials_path)))

    def set_aside(self, trial: RunFolder) -> None:
        """Takes a trial that cannot be read out of the sweep, and keeps what is left of it."""
        move_away(trial.path, RunRecord.FILE, self.path / "damaged" / trial.id)
