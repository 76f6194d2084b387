"""A run's folder: its records, per-epoch metrics and checkpoints."""

import json
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypeAlias

from orchestrator.errors import BadInput, CorruptCheckpoint
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import (
    is_whole,
    read_if_present,
    remove_file,
    remove_folder,
    replace_file,
    whole_folders,
    write_synced,
)
from orchestrator.store.folders import Folder, FolderOutcome, FolderRecord
from orchestrator.store.locks import exclusive
from orchestrator.store.paths import AnyPath
from orchestrator.store.records import Part, Record

# A line of metrics.jsonl: the metrics, and the keys in BOOKKEEPING.
EpochLine: TypeAlias = dict[str, Any]
# Under `train.steps`: the updates of the weights so far.
STEP = "optimiser_step"
BOOKKEEPING = ("epoch", "time", "best_epoch", STEP)
# In the folder of a command's run: what `{dir}` stands for.
FILES = "files"


class Adoption(Part):
    """Population-based training gave a trial another's weights, and new values."""

    epoch: int
    donor: str
    params: dict[str, Any]


class Reuse(Part):
    """The trial's first epochs were trained by this run of an earlier sweep."""

    run: str
    epochs: int


class TrialInfo(Part):
    sweep: str
    number: int
    # Trials of one point differ only in their seed and their fold.
    point: int
    params: dict[str, Any]
    fold: int | None = None
    reused: Reuse | None = None
    confirms: bool = False
    # It trains in a stacked model with others.
    fused: bool = False
    # Its scheduler changes its values as it trains.
    evolves: bool = False
    adoptions: list[Adoption] = []


class RunRecord(FolderRecord):
    FILE = "run.json"

    data_fingerprint: str | None
    # How many the model has, if the product built it.
    parameters: int | None = None
    trial: TrialInfo | None = None


class Outcome(FolderOutcome):
    # Computed once, from the best checkpoint.
    metrics: dict[str, float | None] = {}
    reason: str | None = None
    traceback: str | None = None
    # The version of each installed package that its process had imported.
    packages: dict[str, str] = {}


# The reasons that `orchestrator stop` gives.
TRIAL_STOPPED = "stopped by the user (orchestrator stop)"
SWEEP_STOPPED = "the sweep was stopped (orchestrator stop)"


class StopRequest(Record):
    """The driver's or the user's word to the worker, read before each epoch."""

    FILE = "stop.json"

    reason: str


def steps_done(history: list[EpochLine]) -> int | None:
    """None unless the run counts steps, and has reported."""
    return history[-1].get(STEP) if history else None


def metrics_of(line: EpochLine) -> dict[str, float | None]:
    return {key: value for key, value in line.items() if key not in BOOKKEEPING}


class RunFolder(Folder):
    @classmethod
    def create(
        cls,
        parent: AnyPath,
        record: RunRecord,
        files: dict[str, str],
        start: Checkpoint | None = None,
        outcome: Outcome | None = None,
        code: dict[str, Any] | None = None,
    ) -> Self:
        """`start` is copied in, since its source may go before this run is resumed."""
        with cls.staged(parent, record, files, code) as staged:
            if start:
                start.copy_to(staged.start_path)
            if outcome:
                outcome.write(staged.path)
        return cls(parent / record.id)

    @property
    def owner(self) -> Folder:
        return Folder(self.path.parent.parent) if self.path.parent.name == "trials" else self

    def record(self) -> RunRecord:
        return RunRecord.read(self.path)

    def outcome(self) -> Outcome | None:
        return Outcome.read_if_present(self.path)

    def reopen(self) -> None:
        remove_file(self.path / StopRequest.FILE)
        super().reopen()

    def writing(
        self, notify: Callable[[str], None] = lambda text: None
    ) -> AbstractContextManager[None]:
        """Held by the worker, which can outlive a killed driver by a few seconds."""
        refusal = f"A worker is still writing to {self.path}. Try again when it has ended."
        return exclusive(self.path / "worker.lock", refusal, 60, notify)

    def history(self) -> list[EpochLine]:
        """A line that a crash cut short is left out; its checkpoint still has it."""
        return _read_lines(self.path / "metrics.jsonl")

    def append_history(self, line: EpochLine) -> None:
        write_synced(self.path / "metrics.jsonl", _encode([line]), "ab")

    def rewrite_history(self, lines: list[EpochLine]) -> None:
        replace_file(self.path / "metrics.jsonl", _encode(lines))

    def steps(self) -> list[dict[str, Any]]:
        """What `train.log_every` recorded: `epoch`, `step`, `time` and the metrics."""
        return _read_lines(self.path / "steps.jsonl")

    def append_steps(self, lines: list[dict[str, Any]]) -> None:
        write_synced(self.path / "steps.jsonl", _encode(lines), "ab")

    def forget_steps_after(self, epoch: int) -> None:
        kept = [line for line in self.steps() if line["epoch"] <= epoch]
        replace_file(self.path / "steps.jsonl", _encode(kept))

    @property
    def checkpoints(self) -> AnyPath:
        return self.path / "checkpoints"

    @property
    def start_path(self) -> AnyPath:
        """The checkpoint that `reload=` named."""
        return self.checkpoints / "start"

    def epoch_path(self, epoch: int) -> AnyPath:
        return self.checkpoints / f"epoch-{epoch:04d}"

    def adopted_path(self, epoch: int) -> AnyPath:
        return self.checkpoints / f"adopted-{epoch:04d}"

    def saved_epochs(self) -> list[int]:
        names = (p.name.removeprefix("epoch-") for p in whole_folders(self.checkpoints, "epoch-"))
        return sorted(int(name) for name in names if name.isdecimal())

    def midway_path(self, epoch: int, steps: int) -> AnyPath:
        """After `steps` updates in `epoch`. Its name keeps it out of best, last and any lookup."""
        return self.checkpoints / f"midway-{epoch:04d}-{steps:08d}"

    def saved_steps(self, epoch: int) -> list[int]:
        manifests = self.checkpoints.glob(f"midway-{epoch:04d}-*/{Manifest.FILE}")
        names = (path.parent.name.rpartition("-")[2] for path in manifests)
        return sorted(int(name) for name in names if name.isdecimal())

    def progress(self) -> tuple[int, int]:
        """The epochs that are saved, and the steps that are saved inside the next one."""
        epochs = max(self.saved_epochs(), default=0)
        return epochs, max(self.saved_steps(epochs + 1), default=0)

    def remove_midway(self, but: Collection[AnyPath] = ()) -> None:
        for path in whole_folders(self.checkpoints, "midway-"):
            if path not in but:
                remove_folder(path)

    def has_checkpoints(self) -> bool:
        return (
            self.checkpoints.is_dir() if isinstance(self.path, Path) else bool(self.saved_epochs())
        )

    def resume_point(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest checkpoint that the run can go on from, and what is wrong with newer ones.

        The checkpoint that it names as the best must be whole too, since the run may end on it.
        """
        faults: list[str] = []
        for epoch in reversed(self.saved_epochs()):
            try:
                checkpoint = Checkpoint.open(self.epoch_path(epoch))
                for needed in {epoch, checkpoint.manifest.metrics.get("best_epoch", epoch)}:
                    Checkpoint.open(self.epoch_path(needed)).verify()
            except CorruptCheckpoint as error:
                faults.append(str(error))
            else:
                return checkpoint, faults
        return None, faults

    def best_and_last(self, history: list[EpochLine]) -> tuple[AnyPath | None, AnyPath | None]:
        """The checkpoints that exist. A run that has trained nothing has what it reloaded."""
        if history:
            best = self.epoch_path(history[-1]["best_epoch"])
            last = self.epoch_path(history[-1]["epoch"])
        else:
            best = last = self.start_path
        return (best if is_whole(best) else None), (last if is_whole(last) else None)

    def keep_only(self, epochs: Collection[int]) -> None:
        for epoch in self.saved_epochs():
            if epoch not in epochs:
                remove_folder(self.epoch_path(epoch))


def _read_lines(path: AnyPath) -> list[dict[str, Any]]:
    lines = (read_if_present(path) or b"").split(b"\n")[:-1]
    try:
        read = [json.loads(line) for line in lines if line.strip()]
        if not all(isinstance(line, dict) and "epoch" in line for line in read):
            raise ValueError("a line names no epoch")
        return read
    except ValueError as error:
        raise BadInput(f"{path} is damaged ({error}). Restore it from a copy.") from None


def _encode(lines: list[EpochLine]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
