"""One run's bookkeeping: where it resumes, what it saves each epoch, and when it ends."""

import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from orchestrator.config.trial import TrialConfig
from orchestrator.errors import (
    CorruptCheckpoint,
    OrchestratorError,
    OutOfTime,
    UserCodeError,
    is_out_of_memory,
    machine_failure,
    out_of_memory_reason,
)
from orchestrator.run.checkpointer import Checkpointer, Tensors
from orchestrator.run.packages import with_packages
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import is_whole, remove_leftovers
from orchestrator.store.folders import Ending
from orchestrator.store.runs import (
    BOOKKEEPING,
    GPU_SECONDS,
    Cause,
    EpochLine,
    Outcome,
    RunFolder,
    StopRequest,
    gpu_seconds,
    steps_done,
)
from orchestrator.trees import lookup
from orchestrator.usercode.bundle import targets_in
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.tracebacks import user_traceback

Metrics: TypeAlias = dict[str, float]


@dataclass(frozen=True)
class Epoch:
    metrics: Metrics
    weights: Tensors = field(default_factory=dict)
    # Whatever else an exact resume needs.
    training_state: Tensors | None = None


@dataclass(frozen=True)
class End:
    status: Ending
    reason: str | None = None
    cause: Cause | None = None
    # Those that are computed once, after the last epoch.
    metrics: Metrics = field(default_factory=dict)


def finite_or_none(metrics: Metrics) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Recorder:
    """Writes a run's checkpoints, history and outcome. Only without a worker does the driver."""

    def __init__(
        self,
        folder: RunFolder,
        config: TrialConfig,
        saves_checkpoints: bool = True,
        gpu_clock: Callable[[], float] | None = None,
    ) -> None:
        """`gpu_clock` counts the seconds of a whole card that the run has had."""
        self.folder, self.config, self.saves_checkpoints = folder, config, saves_checkpoints
        self.record = folder.record()
        self.history: list[EpochLine] = []
        self.start = Checkpoint.open(folder.start_path) if config.reload else None
        self._config_tree = config.to_tree()
        self.code = folder.code() if targets_in(self._config_tree) else None
        self._manifest = Manifest(config=self._config_tree, data={}, run=folder.id, code=self.code)
        self.has_ended = False
        # An epoch whose checkpoint stays, however old it is.
        self.kept_epoch = 0
        # The steps of the next epoch after which there is a checkpoint.
        self._mid_epoch_steps: list[int] = []
        self.checkpointer = Checkpointer()
        # The epochs that have had a checkpoint, and the last one with the lines since then.
        self._saved: list[int] = []
        self._unsaved: tuple[Epoch, list[EpochLine]] | None = None
        # Lines that are on the disk, and have not been reported.
        self._durable: deque[EpochLine] = deque()
        self._gpu_clock, self._clocked = gpu_clock, gpu_clock() if gpu_clock else 0

    @property
    def epoch(self) -> int:
        """How many are done."""
        return len(self.history)

    @property
    def best_epoch(self) -> int:
        return int(self.history[-1]["best_epoch"]) if self.history else 0

    def describe_model(self, **fields: Any) -> None:
        """Sets fields of the `Manifest` of every checkpoint from now on."""
        self._manifest = self._manifest.model_copy(update=fields)

    def recover(self) -> tuple[Checkpoint | None, str | None]:
        """Makes the folder agree with its newest whole checkpoint, and returns what to train from.

        The text says so if that meant going back.
        """
        folder = self.folder
        if not self.saves_checkpoints:
            self.history = folder.history()
            self.forget_from(self.epoch)  # A crash may have cut the last line short.
            return None, None
        remove_leftovers(folder.checkpoints)
        checkpoint, faults = folder.resume_point()
        lines = folder.history()
        if checkpoint:
            manifest = checkpoint.manifest
            own = [*manifest.unsaved, manifest.metrics]
            self.history = [*lines[: manifest.epoch - len(own)], *own]
        if lines or checkpoint or faults:
            folder.keep_only(range(self.epoch + 1))
            folder.rewrite_history(self.history)
            self._saved = folder.saved_epochs()
        self._keep_mid_epoch(folder.saved_steps(self.epoch + 1))
        if is_whole(folder.exploit_path(self.epoch)):
            checkpoint = Checkpoint.open(folder.exploit_path(self.epoch))
        if not faults:
            return checkpoint, None
        return checkpoint, f"{faults[0]}\nRun {folder.id} goes back to epoch {self.epoch + 1}."

    def forget_from(self, kept: int) -> None:
        """Takes back every epoch but the first `kept`."""
        del self.history[kept:]
        if self.saves_checkpoints:
            self.folder.keep_only(range(kept + 1))
        if (self.folder.path / "metrics.jsonl").is_file():
            self.folder.rewrite_history(self.history)

    def recover_mid_epoch(self) -> tuple[Checkpoint | None, str | None]:
        """After `recover`, the same for the checkpoints inside the next epoch."""
        fault, found, steps = None, None, list(self._mid_epoch_steps)
        while steps and not found:
            try:
                checkpoint = Checkpoint.open(self.folder.mid_epoch_path(self.epoch + 1, steps[-1]))
                checkpoint.verify()
                found = checkpoint
            except CorruptCheckpoint as error:
                fault = fault or error
                steps.pop()
        if not fault:
            return found, None
        self._keep_mid_epoch(steps)
        place = f"step {steps[-1]}" if steps else "the start"
        return (
            found,
            f"{fault}\nRun {self.folder.id} goes back to {place} of epoch {self.epoch + 1}.",
        )

    def save_mid_epoch(self, steps: int, weights: Tensors, state: Tensors) -> None:
        self.checkpointer.wait()
        path = self.folder.mid_epoch_path(self.epoch + 1, steps)
        Checkpoint.save(
            path, self._manifest.model_copy(update={"epoch": self.epoch}), weights, state
        )
        self._keep_mid_epoch([*self._mid_epoch_steps, steps][-self.config.checkpoint.keep_last :])

    def forget_mid_epoch(self) -> None:
        if self._mid_epoch_steps:
            self._keep_mid_epoch([])

    def _keep_mid_epoch(self, steps: list[int]) -> None:
        self._mid_epoch_steps = steps
        self.folder.remove_mid_epoch(
            but=[self.folder.mid_epoch_path(self.epoch + 1, n) for n in steps]
        )

    def reason_to_end(self) -> End | None:
        epochs, patience = self.config.epochs, self.config.patience
        if steps := self.config.steps:
            complete = (steps_done(self.history) or 0) >= steps
        else:
            complete = epochs is not None and self.epoch >= epochs
        if self.config.eval_only or complete:
            return End("finished")
        if patience and self._epochs_since_best() >= patience:
            unit = "report" if steps else "epoch"
            reason = f"no new best for {patience} {unit}(s) (train.patience)"
            return End("stopped", reason, Cause.PATIENCE)
        if request := StopRequest.read_if_present(self.folder.path):
            return End("stopped", request.reason, request.cause)
        return None

    def _epochs_since_best(self) -> int:
        if self.config.objective.at == "best" or not self.config.validates:
            return self.epoch - self.best_epoch
        scores = list(map(self.config.objective.of_epochs.score, self.history))
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0

    def save_steps(self, steps: list[Metrics]) -> None:
        """Those of the epoch that is about to be saved."""
        self.folder.append_steps([{"epoch": self.epoch + 1, **finite_or_none(s)} for s in steps])

    def add_epoch(self, trained: Epoch) -> None:
        """Saves it if that is due. Its tensors must not change before the next epoch begins."""
        epoch = self.epoch + 1
        line: dict[str, Any] = {"epoch": epoch, **finite_or_none(trained.metrics)}
        line |= self._evolving_values()
        line.update(best_epoch=self._best_with(line, self.best_epoch), time=time.time())
        if self._gpu_clock:
            line[GPU_SECONDS] = self._gpu_seconds()
        self.history.append(line)
        lines = [*self._unsaved[1], line] if self._unsaved else [line]
        self._unsaved = trained, lines
        is_due = len(lines) >= self.config.checkpoint.every or not self.saves_checkpoints
        # Where every epoch counts as the best, the last is saved in any case.
        if is_due or (line["best_epoch"] == epoch and self._chooses):
            self.save()

    @property
    def _chooses(self) -> bool:
        return self.config.validates and self.config.objective.at == "best"

    def _best_with(self, line: EpochLine, best: int) -> int:
        """`best` is that of the epochs before it."""
        score = self.config.objective.of_epochs.score
        is_behind = best and self._chooses and score(line) <= score(self.history[best - 1])
        return best if is_behind else int(line["epoch"])

    def revise(self, epochs: dict[int, Metrics]) -> None:
        """Gives other metrics to epochs that have no checkpoint."""
        lines, best = [], 0
        for line in self.history:
            if metrics := epochs.get(line["epoch"]):
                kept = {k: v for k, v in line.items() if k in (*BOOKKEEPING, "epoch_seconds")}
                line = kept | finite_or_none(metrics)
            lines.append(dict(line))
        before, self.history = self.history, lines
        for line in lines:
            best = line["best_epoch"] = self._best_with(line, best)
        if lines != before:
            self.folder.rewrite_history(lines)

    def save_epoch(self, trained: Epoch) -> None:
        """For a runner that reports an epoch by itself."""
        self.add_epoch(trained)
        self._durable.clear()

    @property
    def has_unsaved(self) -> bool:
        return self._unsaved is not None

    def save(self) -> None:
        assert self._unsaved is not None
        (trained, lines), self._unsaved = self._unsaved, None
        if not self.saves_checkpoints:
            return self._append(lines)
        self._saved = [*(n for n in self._saved if n < self.epoch), self.epoch]
        del self._saved[: -self.config.checkpoint.keep_last]
        kept = {self.kept_epoch, *self._saved}
        kept |= {self.history[epoch - 1]["best_epoch"] for epoch in self._saved}
        states = [s for s in (trained.weights, trained.training_state) if s is not None]
        self.checkpointer.save(states, partial(self._write, lines, kept))
        if self._mid_epoch_steps:
            self.checkpointer.wait()
            self.forget_mid_epoch()
        return None

    def _write(self, lines: list[EpochLine], kept: set[int], *states: Tensors) -> None:
        """The checkpoint comes first, so that an epoch which was reported is never lost."""
        *unsaved, line = lines
        fields = {"epoch": line["epoch"], "metrics": line, "unsaved": unsaved}
        path, manifest = (
            self.folder.epoch_path(line["epoch"]),
            self._manifest.model_copy(update=fields),
        )
        Checkpoint.save(path, manifest, *states)
        self.folder.append_history(*lines)
        self.folder.keep_only(kept)
        self._durable += lines

    def _append(self, lines: list[EpochLine]) -> None:
        self.folder.append_history(*lines)
        self._durable += lines

    def keep_unsaved_lines(self) -> None:
        """For a run that has diverged, whose weights are no longer those of its last line."""
        if self._unsaved:
            self._append(self._unsaved[1])
        self._unsaved = None

    def take_durable_lines(self) -> Iterator[EpochLine]:
        """Raises what a write in the background has."""
        if self.checkpointer.is_idle():
            self.checkpointer.wait()
        while self._durable:
            yield self._durable.popleft()

    def _gpu_seconds(self) -> float:
        """So far, with those from before a pause or a resume."""
        before, self._clocked = self._clocked, self._gpu_clock() if self._gpu_clock else 0
        return gpu_seconds(self.history) + self._clocked - before

    def _evolving_values(self) -> Metrics:
        """Swept values that change as the run goes are logged with each epoch."""
        if self.record.trial is None or not self.record.trial.evolves:
            return {}
        values = {key: lookup(self._config_tree, key) for key in self.record.trial.params}
        return {key: value for key, value in values.items() if type(value) in (int, float)}

    def best_checkpoint(self) -> Checkpoint | None:
        return (
            Checkpoint.open(self.folder.epoch_path(self.best_epoch)) if self.epoch else self.start
        )

    def end(self, end: End) -> None:
        metrics = finite_or_none(end.metrics)
        outcome = Outcome(
            status=end.status,
            time=time.time(),
            reason=end.reason,
            cause=end.cause,
            metrics=metrics,
            gpu_seconds=self._gpu_seconds(),
        )
        with_packages(outcome).after(self.history).write(self.folder.path)
        self.has_ended = True
        if end.status != "stopped":
            self.forget_mid_epoch()


def record_failure(folder: RunFolder, error: BaseException, gpu_seconds: float | None) -> None:
    """Raises where the machine has failed a sweep's trial, which is then only interrupted."""
    reason, trace = f"{type(error).__name__}: {error}", None
    if failure := machine_failure(error):
        reason = failure
        if folder.owner.path != folder.path:
            raise OrchestratorError(reason) from None
    elif is_out_of_memory(error):
        reason = out_of_memory_reason(reason)
    elif isinstance(error, OrchestratorError):
        reason, trace = str(error), error.traceback if isinstance(error, UserCodeError) else None
    elif active_code():
        trace = user_traceback(error)
    else:
        trace = "".join(traceback.format_exception(error))
    cause = Cause.TRIAL_MINUTES if isinstance(error, OutOfTime) else None
    outcome = Outcome(
        status="failed",
        time=time.time(),
        reason=reason,
        cause=cause,
        traceback=trace,
        gpu_seconds=gpu_seconds,
    )
    try:
        with_packages(outcome).write(folder.path)
    except OSError:
        raise OrchestratorError(reason) from None
