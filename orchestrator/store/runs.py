"""A run's folder: its records, per-epoch metrics and checkpoints."""

import json
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, Self, TypeAlias

from pydantic import ConfigDict, Field

from orchestrator.errors import CorruptCheckpoint
from orchestrator.masking import known_secrets_in
from orchestrator.store import damage
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import (
    has_folders,
    is_whole,
    read_if_present,
    remove_folder,
    replace_file,
    whole_folders,
    write_synced,
)
from orchestrator.store.folders import STOP_FILE, Folder, FolderOutcome, FolderRecord
from orchestrator.store.locks import exclusive
from orchestrator.store.paths import AnyPath
from orchestrator.store.records import Part, Record

LOG_FILE = "output.log"
# A line of metrics.jsonl: the metrics, and the keys in BOOKKEEPING.
EpochLine: TypeAlias = dict[str, Any]
# It begins the names of the final metrics that belong to gradient boosting.
BASELINE = "baseline_"
# Under `train.steps`: the updates of the weights so far.
STEP = "optimiser_step"
# On a GPU: the run's share of a card's time so far.
GPU_SECONDS = "gpu_seconds"
BOOKKEEPING = ("epoch", "time", "best_epoch", GPU_SECONDS, STEP)
# In the folder of a script's run: what `{dir}` stands for.
FILES = "files"


class Exploit(Part):
    """Population-based training gave a trial another's weights, and new values."""

    epoch: int
    donor: str
    params: dict[str, Any]


class Reuse(Part):
    """The trial's first epochs were trained by this run of an earlier sweep."""

    run: str
    epochs: int


class TrialInfo(Part):
    model_config = ConfigDict(serialize_by_alias=True)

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
    # Its stored key is that of the first release.
    exploits: list[Exploit] = Field(default=[], alias="adoptions")


class RunRecord(FolderRecord):
    FILE = "run.json"

    data_fingerprint: str | None
    # How many the model has, if the product built it.
    parameters: int | None = None
    trial: TrialInfo | None = None

    @property
    def wants_spare(self) -> bool:
        """A run on its own can be reloaded from any checkpoint, but a ranking needs its trials."""
        return self.trial is not None


class Cause(StrEnum):
    """Why a run ended early. Decisions go by this, and never by the words of its `reason`."""

    # By itself: train.patience, or a function that reported past train.epochs.
    PATIENCE = "patience"
    PAST_EPOCHS = "past_epochs"
    # `orchestrator stop`, for the run or for its whole sweep.
    RUN_STOPPED = "run_stopped"
    SWEEP_STOPPED = "sweep_stopped"
    # A limit of its sweep.
    SWEEP_MINUTES = "sweep_minutes"
    SWEEP_EPOCHS = "sweep_epochs"
    SWEEP_TARGET = "sweep_target"
    # Its scheduler stopped it, or left it paused.
    PRUNED = "pruned"
    NOT_PROMOTED = "not_promoted"
    # It failed, past trial.max_minutes.
    TRIAL_MINUTES = "trial_minutes"


class Outcome(FolderOutcome):
    # Computed once, from the best checkpoint.
    metrics: dict[str, float | None] = {}
    reason: str | None = None
    cause: Cause | None = None
    traceback: str | None = None
    # With the time after its last epoch, if a worker ended it.
    gpu_seconds: float | None = None
    # The version of each installed package that its process had imported.
    packages: dict[str, str] = {}
    # The best and the last line of metrics.jsonl, by which damage to that is noticed and mended.
    lines: list[EpochLine] = []
    # The secrets in its log, which a `sync` from another shell would not know for such.
    printed: list[str] = Field(default=[], exclude_if=lambda secrets: not secrets)

    @classmethod
    def stopped_by(cls, request: "StopRequest") -> Self:
        return cls(status="stopped", time=time.time(), reason=request.reason, cause=request.cause)

    def write(self, folder: AnyPath) -> None:
        log = folder / LOG_FILE
        found = known_secrets_in(log) if isinstance(log, Path) and log.is_file() else []
        Record.write(self.model_copy(update={"printed": sorted({*self.printed, *found})}), folder)

    def after(self, history: list[EpochLine]) -> Self:
        lines = [history[history[-1]["best_epoch"] - 1], history[-1]] if history else []
        return self.model_copy(update={"lines": lines})


class StopRequest(Record):
    """The driver's or the user's word to the worker, read before each epoch."""

    FILE = STOP_FILE
    IF_LOST = "It is passed over."

    reason: str
    cause: Cause


OUT_OF_TIME = StopRequest(
    reason="the sweep's time ran out (sweep.max_minutes)", cause=Cause.SWEEP_MINUTES
)


def steps_done(history: list[EpochLine]) -> int | None:
    """None unless the run counts steps, and has reported."""
    return history[-1].get(STEP) if history else None


def gpu_seconds(history: list[EpochLine]) -> float:
    return float(history[-1].get(GPU_SECONDS, 0)) if history else 0.0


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

    def writing(
        self, notify: Callable[[str], None] = lambda text: None, is_brief: bool = False
    ) -> AbstractContextManager[None]:
        """Held by the worker, which can outlive a killed driver by a few seconds."""
        refusal = f"A worker is still writing to {self.path}. Try again when it has ended."
        return exclusive(self.path / "worker.lock", refusal, 60, notify, is_brief)

    def history(self, outcome: Outcome | None = None) -> list[EpochLine]:
        """A line that a crash cut short is left out; its checkpoint still has it.

        Any other that is lost is named, and taken from the outcome or a checkpoint.
        """
        spare = {line["epoch"]: line for line in outcome.lines} if outcome else {}
        # The checkpoints first, since a live run's history can then be at most one save behind.
        saved = [] if spare else self.saved_epochs()
        may_lag = outcome is None or outcome.status == "failed"
        lines, is_garbled = _read_lines(path := self.path / "metrics.jsonl")
        epochs = max([0, *spare, *(n - may_lag for n in saved), *(ln["epoch"] for ln in lines)])
        if len(lines) == epochs and not is_garbled:
            return lines
        is_whole_so_far = not is_garbled and all(ln["epoch"] <= len(lines) for ln in lines)
        for epoch in self.saved_epochs():
            with suppress(CorruptCheckpoint):  # Whoever needs that checkpoint names it.
                manifest = Checkpoint.open(self.epoch_path(epoch)).manifest
                before = epoch - 1 - len(manifest.unsaved)
                if may_lag and is_whole_so_far and epoch > epochs and before <= len(lines):
                    return lines
                spare = (
                    {ln["epoch"]: ln for ln in manifest.unsaved} | {epoch: manifest.metrics} | spare
                )
        known = {n: line for n, line in spare.items() if line} | {ln["epoch"]: ln for ln in lines}
        mended = _without_gaps(known)
        text = f"has {len(lines)} of its {max(epochs, len(mended))} epochs"
        if mended and mended[-1]["best_epoch"] in known and len(mended) >= epochs:
            text += ". The best and the last were recovered, so its score is right."
        elif mended and mended[-1]["best_epoch"] in known:
            text += f", and no checkpoint has the rest. It counts as trained for {len(mended)}."
        else:
            text += ", and no checkpoint has its best one, so it has no score."
        damage.note(path, f"is damaged: it {text}", lambda: self.rewrite_history(mended))
        return mended

    def append_history(self, *lines: EpochLine) -> None:
        write_synced(self.path / "metrics.jsonl", _encode([*lines]), "ab")

    def rewrite_history(self, lines: list[EpochLine]) -> None:
        replace_file(self.path / "metrics.jsonl", _encode(lines))

    def steps(self) -> list[dict[str, Any]]:
        """What `train.log_every` recorded: `epoch`, `step`, `time` and the metrics."""
        lines, is_garbled = _read_lines(path := self.path / "steps.jsonl")
        if is_garbled:
            text = "is damaged. The lines that cannot be read are left out."
            damage.note(path, text, lambda: replace_file(path, _encode(lines)))
        return lines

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

    def exploit_path(self, epoch: int) -> AnyPath:
        """Another trial's checkpoint, from which this one goes on after `epoch`."""
        return self.checkpoints / f"adopted-{epoch:04d}"

    def saved_epochs(self) -> list[int]:
        names = (p.name.removeprefix("epoch-") for p in whole_folders(self.checkpoints, "epoch-"))
        return sorted(int(name) for name in names if name.isdecimal())

    def mid_epoch_path(self, epoch: int, steps: int) -> AnyPath:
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

    def remove_mid_epoch(self, but: Collection[AnyPath] = ()) -> None:
        for path in whole_folders(self.checkpoints, "midway-"):
            if path not in but:
                remove_folder(path)

    @property
    def models(self) -> AnyPath:
        """What a loser can do without: its checkpoints, or a script's own files."""
        return self.path / FILES if any((self.path / FILES).glob("*")) else self.checkpoints

    def has_checkpoints(self) -> bool:
        return has_folders(self.checkpoints) or self.models != self.checkpoints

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


def _read_lines(path: AnyPath) -> tuple[list[dict[str, Any]], bool]:
    """Those that can be read, and whether there are others."""
    texts = [text for text in (read_if_present(path) or b"").split(b"\n")[:-1] if text.strip()]
    lines = []
    for text in texts:
        with suppress(ValueError):
            if isinstance(line := json.loads(text), dict) and type(line.get("epoch")) is int:
                lines.append(line)
    return lines, len(lines) < len(texts)


def _without_gaps(known: dict[int, EpochLine]) -> list[EpochLine]:
    """An epoch that is lost gets a line with no metrics."""
    lines: list[EpochLine] = []
    for epoch in sorted(known):
        while len(lines) + 1 < epoch:
            best = lines[-1]["best_epoch"] if lines else 1
            lines.append(
                {"epoch": len(lines) + 1, "best_epoch": best, "time": known[epoch]["time"]}
            )
        lines.append(known[epoch])
    return lines


def _encode(lines: list[EpochLine]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
