"""One run's bookkeeping: where it resumes, what it saves each epoch, and when it ends."""

import math
import time
from typing import Any

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import Metrics, Tensors
from orchestrator.errors import BadInput, CorruptCheckpoint
from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.store.files import is_whole, remove_leftovers
from orchestrator.store.folders import Ending
from orchestrator.store.midway import midway_path, remove_midway, saved_steps
from orchestrator.store.runs import EpochLine, Outcome, RunFolder, StopRequest
from orchestrator.trees import lookup
from orchestrator.usercode.bundle import targets_in


def finite_or_none(metrics: Metrics) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Recorder:
    """The only writer of a run's checkpoints, history and outcome."""

    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        self.folder, self.config = folder, config
        self.record = folder.record()
        self.history: list[EpochLine] = []
        self.start = Checkpoint.open(folder.start_path) if config.reload else None
        self._config_tree = config.to_tree()
        self.code = folder.code() if targets_in(self._config_tree) else None
        # An epoch whose checkpoint stays, however old it is.
        self.kept_epoch = 0
        # The steps of the next epoch after which there is a checkpoint.
        self._midway_steps: list[int] = []

    @property
    def epoch(self) -> int:
        """How many are done."""
        return len(self.history)

    @property
    def best_epoch(self) -> int:
        return int(self.history[-1]["best_epoch"]) if self.history else 0

    def recover(self) -> tuple[Checkpoint | None, str | None]:
        """Makes the folder agree with its newest whole checkpoint, and returns what to train from.

        The text says so if that meant going back.
        """
        folder = self.folder
        remove_leftovers(folder.checkpoints)
        checkpoint, faults = folder.resume_point()
        lines = folder.history()
        if checkpoint:
            manifest = checkpoint.manifest
            self.history = [*lines[: manifest.epoch - 1], manifest.metrics]
            if self.epoch != manifest.epoch:
                raise BadInput(
                    f"{folder.path}: metrics.jsonl lacks epochs. Restore it from a copy."
                )
        if lines or checkpoint or faults:
            folder.keep_only(range(self.epoch + 1))
            folder.rewrite_history(self.history)
        self._keep_midway(saved_steps(folder, self.epoch + 1))
        if self.config.train.log_every:
            folder.forget_steps_after(self.epoch)
        if is_whole(folder.adopted_path(self.epoch)):
            checkpoint = Checkpoint.open(folder.adopted_path(self.epoch))
        if not faults:
            return checkpoint, None
        return checkpoint, f"{faults[0]}\nRun {folder.id} goes back to epoch {self.epoch + 1}."

    def recover_midway(self) -> tuple[Checkpoint | None, str | None]:
        """After `recover`, the same for the checkpoints inside the next epoch."""
        fault, found, steps = None, None, list(self._midway_steps)
        while steps and not found:
            try:
                checkpoint = Checkpoint.open(midway_path(self.folder, self.epoch + 1, steps[-1]))
                checkpoint.verify()
                found = checkpoint
            except CorruptCheckpoint as error:
                fault = fault or error
                steps.pop()
        if not fault:
            return found, None
        self._keep_midway(steps)
        place = f"step {steps[-1]}" if steps else "the start"
        return (
            found,
            f"{fault}\nRun {self.folder.id} goes back to {place} of epoch {self.epoch + 1}.",
        )

    def save_midway(self, steps: int, dataset: Dataset, weights: Tensors, state: Tensors) -> None:
        path = midway_path(self.folder, self.epoch + 1, steps)
        Checkpoint.save(path, self._manifest(dataset, self.epoch, {}), weights, state)
        self._keep_midway([*self._midway_steps, steps][-self.config.checkpoint.keep_last :])

    def forget_midway(self) -> None:
        if self._midway_steps:
            self._keep_midway([])

    def _keep_midway(self, steps: list[int]) -> None:
        self._midway_steps = steps
        remove_midway(self.folder, but=[midway_path(self.folder, self.epoch + 1, n) for n in steps])

    def reason_to_end(self) -> tuple[Ending, str | None] | None:
        train = self.config.train
        if self.config.eval_only or self.epoch >= train.epochs:
            return "finished", None
        if train.patience and self.epoch - self.best_epoch >= train.patience:
            return "stopped", f"no new best for {train.patience} epoch(s) (train.patience)"
        if request := StopRequest.read_if_present(self.folder.path):
            return "stopped", request.reason
        return None

    def save_steps(self, steps: list[Metrics]) -> None:
        """Those of the epoch that is about to be saved."""
        self.folder.append_steps([{"epoch": self.epoch + 1, **finite_or_none(s)} for s in steps])

    def save_epoch(
        self, metrics: Metrics, dataset: Dataset, weights: Tensors, training_state: Tensors | None
    ) -> EpochLine:
        """The checkpoint comes first, so that an epoch which was reported is never lost."""
        epoch, score = self.epoch + 1, self.config.objective.score
        line: dict[str, Any] = {"epoch": epoch, **finite_or_none(metrics)}
        line |= self._evolving_values()
        improved = not self.history or score(line) > score(self.history[self.best_epoch - 1])
        line.update(best_epoch=epoch if improved else self.best_epoch, time=time.time())
        manifest = self._manifest(dataset, epoch, line)
        Checkpoint.save(self.folder.epoch_path(epoch), manifest, weights, training_state)
        self.folder.append_history(line)
        self.history.append(line)
        recent = self.history[-self.config.checkpoint.keep_last :]
        kept = {line[key] for line in recent for key in ("epoch", "best_epoch")}
        self.folder.keep_only({*kept, self.kept_epoch})
        self.forget_midway()
        return line

    def _manifest(self, dataset: Dataset, epoch: int, line: EpochLine) -> Manifest:
        return Manifest(
            config=self._config_tree,
            data=dataset.info.to_tree(),
            auto_size=None if self.config.trainer else self.config.task.auto_size(dataset.info),
            data_fingerprint=dataset.fingerprint,
            run=self.folder.id,
            epoch=epoch,
            metrics=line,
            code=self.code,
        )

    def _evolving_values(self) -> Metrics:
        """Population-based training changes these as the run goes, so they are logged per epoch."""
        if self.config.sweep.scheduler != "pbt" or self.record.trial is None:
            return {}
        values = {key: lookup(self._config_tree, key) for key in self.record.trial.params}
        return {key: value for key, value in values.items() if type(value) in (int, float)}

    def best_checkpoint(self) -> Checkpoint | None:
        return (
            Checkpoint.open(self.folder.epoch_path(self.best_epoch)) if self.epoch else self.start
        )

    def end(self, status: Ending, reason: str | None, metrics: Metrics) -> None:
        Outcome(
            status=status,
            time=time.time(),
            reason=reason,
            metrics=finite_or_none(metrics),
        ).write(self.folder.path)
        if status != "stopped":
            self.forget_midway()
