"""Runs the user's own training function as a run: each report is an epoch."""

import math
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import torch

from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import Metrics
from orchestrator.errors import BadInput, OrchestratorError, suggest
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import TRAINING_STATE, Checkpoint
from orchestrator.store.folders import Ending
from orchestrator.store.runs import BOOKKEEPING
from orchestrator.store.working_copy import working_copy
from orchestrator.trial.context import Context
from orchestrator.trial.events import EpochSaved, Event
from orchestrator.trial.handoff import callbacks_of
from orchestrator.trial.recorder import Recorder
from orchestrator.usercode.packing import pack, unpack
from orchestrator.usercode.randomness import seed_everything
from orchestrator.usercode.tracebacks import user_errors

_LAYOUT = "layout"
_Result: TypeAlias = tuple[Ending, str | None, Metrics]


def saved_state(checkpoint: Checkpoint) -> Any:
    """What the function reported with this epoch. Of any other checkpoint, the weights."""
    if not checkpoint.manifest.config.get("trainer"):
        return checkpoint.weights()
    if not _has_state(checkpoint):
        raise BadInput(f"{checkpoint.path} holds no state: the function reported none with it.")
    return unpack(checkpoint.weights(), checkpoint.training_state()[_LAYOUT])


def _has_state(checkpoint: Checkpoint) -> bool:
    return TRAINING_STATE in checkpoint.manifest.checksums


class TrainerRun:
    def __init__(self, recorder: Recorder, dataset: Dataset, until_epoch: int | None) -> None:
        self._recorder, self._dataset, self._until_epoch = recorder, dataset, until_epoch
        self._began = time.perf_counter()
        self._source: Checkpoint | None = None

    def train(self, latest: Checkpoint | None, device: torch.device) -> Iterator[Event]:
        recorder = self._recorder
        ending = recorder.reason_to_end()
        if ending and ending[0] != "finished":
            return recorder.end(*ending, {})
        if not ending and self._pauses():
            return None
        with (
            working_copy(recorder.folder.artifacts) as (artifacts, store_artifacts),
            closing(self._reports(self._last_with_state(latest), device, artifacts)) as reports,
        ):
            result = yield from self._follow(reports, store_artifacts)
        # Only now has the function closed its files.
        return recorder.end(*result) if result else None

    def _follow(
        self, reports: Generator[Any, None, Any], store_artifacts: Callable[[], None]
    ) -> Generator[Event, None, _Result | None]:
        """Returns None at a pause."""
        recorder = self._recorder
        while True:
            try:
                epoch, metrics, state = next(reports)
            except StopIteration as end:
                return (yield from self._finish(end.value))
            store_artifacts()
            # An epoch after the last saved state is trained again, but recorded only once.
            if epoch <= recorder.epoch:
                continue
            if recorder.epoch >= recorder.config.train.epochs:
                return "stopped", "it reported past train.epochs", {}
            ending = (yield from self._record(metrics, state)) or recorder.reason_to_end()
            # After its last epoch the function goes on, to whatever it does at its end.
            if ending and ending[0] != "finished":
                return *ending, {}
            if not ending and self._pauses():
                _require_state_to_pause(state)
                return None

    def _pauses(self) -> bool:
        return self._until_epoch is not None and self._recorder.epoch >= self._until_epoch

    def _last_with_state(self, latest: Checkpoint | None) -> int:
        folder = self._recorder.folder
        earlier = (Checkpoint.open(folder.epoch_path(n)) for n in reversed(folder.saved_epochs()))
        found = next((c for c in (latest, *earlier) if c and _has_state(c)), None)
        self._source = found or self._recorder.start
        self._recorder.kept_epoch = epoch = found.manifest.epoch if found else 0
        return epoch

    def _reports(
        self, done: int, device: torch.device, artifacts: Path
    ) -> Generator[Any, None, Any]:
        config = self._recorder.config
        trainer = config.trainer
        assert trainer is not None

        def function(hand_over: Callable[[Any], None]) -> Any:
            context: Context = Context(
                device,
                config.seed,
                self._dataset,
                artifacts,
                done,
                config.train.epochs,
                lambda: self._source and saved_state(self._source),
                lambda metrics, state: hand_over((context.epoch, metrics, state)),
            )
            seed_everything(derive_seed(config.seed, "init"))
            with user_errors(trainer.target):
                return trainer.resolve("trainer")(config.to_tree(), context)

        return callbacks_of(function)

    def _record(self, given: Any, state: Any) -> Generator[Event, None, tuple[Ending, str] | None]:
        recorder, metrics = self._recorder, _numbers(given)
        if "val_loss" in metrics:
            metrics.setdefault("neg_loss", -metrics["val_loss"])
        metrics.setdefault("epoch_seconds", time.perf_counter() - self._began)
        if (objective := recorder.config.objective.metric) not in metrics:
            raise BadInput(
                f"objective.metric: the function reported no '{objective}', which runs are ranked "
                f"by. Report val_loss, or set objective.metric. {suggest(objective, metrics)}"
            )
        for name in ("train_loss", "val_loss", objective):
            if not math.isfinite(metrics.get(name, 0)):
                return "diverged", f"{name} became {metrics[name]} in epoch {recorder.epoch + 1}"
        if state is None:
            line = recorder.save_epoch(metrics, self._dataset, {}, None)
        else:
            tensors, layout = pack(state)
            recorder.kept_epoch = recorder.epoch + 1
            line = recorder.save_epoch(metrics, self._dataset, tensors, {_LAYOUT: layout})
            self._source = Checkpoint.open(recorder.folder.epoch_path(recorder.epoch))
        yield EpochSaved(recorder.folder, line)
        self._began = time.perf_counter()
        return None

    def _finish(self, returned: Any) -> Generator[Event, None, _Result]:
        """What it returns are final metrics, or its one report if it made none."""
        final = _numbers(returned) if isinstance(returned, Mapping) else {}
        if not self._recorder.epoch:
            if not final:
                raise BadInput(
                    "trainer: the function returned without a result. Call "
                    "context.report({'val_loss': ...}) after each epoch."
                )
            if ending := (yield from self._record(final, None)):
                return *ending, {}
        return "finished", None, final


def _numbers(given: Any) -> Metrics:
    if not isinstance(given, Mapping):
        raise BadInput(f"trainer: metrics are a dict of numbers, found a {type(given).__name__}.")
    metrics = {}
    for name, value in given.items():
        if name in BOOKKEEPING or not re.fullmatch(r"\w[\w./ -]{0,200}", str(name)):
            raise BadInput(
                f"trainer: the metric {name!r} needs another name: letters, digits, _ . / and -, "
                f"and none of {', '.join(BOOKKEEPING)}."
            )
        try:
            metrics[str(name)] = float(value.detach() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(
                f"trainer: the metric '{name}' is not one number: {value!r:.80}"
            ) from None
    return metrics


def _require_state_to_pause(state: Any) -> None:
    if state is None:
        raise OrchestratorError(
            "sweep.scheduler=pbt passes state between trials, and the function reported none. "
            "Use context.report(metrics, state)."
        )
