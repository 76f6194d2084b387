"""Trains one run from wherever its folder stands."""

import errno
import math
import socket
import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeVar

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import Engine, Metrics, Step
from orchestrator.engines.hardware import is_out_of_memory, out_of_memory_reason
from orchestrator.errors import Locked, OrchestratorError, StorageError, UserCodeError, WorkerLost
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import replace_file
from orchestrator.store.folders import Ending
from orchestrator.store.midway import progress_of
from orchestrator.store.runs import Outcome, RunFolder
from orchestrator.trial.build import dataset_identity, load_dataset, require_same_data
from orchestrator.trial.engines import build_engine
from orchestrator.trial.events import (
    Assignment,
    EpochSaved,
    Event,
    Halted,
    Notice,
    Progress,
    RunEnded,
    Share,
)
from orchestrator.trial.midway import MidwaySaver
from orchestrator.trial.recorder import Recorder
from orchestrator.trial.reloading import reloaded
from orchestrator.trial.trainer import TrainerRun
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate, active_code, in_code_directory
from orchestrator.usercode.tracebacks import user_traceback

ResultT = TypeVar("ResultT")

_PROGRESS_SECONDS = 0.25
# A reused worker keeps the last dataset for its next trial.
_loaded: dict[str, Dataset] = {}


def train_run(
    run: Assignment, device: torch.device, share: Share, until_epoch: int | None
) -> Iterator[Event]:
    """Never raises: whatever goes wrong becomes the run's outcome, or else halts the driver."""
    folder = run.folder
    try:
        with folder.writing():
            try:
                if folder.outcome() is None:
                    yield from _train_with_restarts(run, device, share, until_epoch)
            except (Locked, StorageError):
                raise
            except Exception as error:
                record_failure(folder, error)
        ended = folder.outcome()
    except (OrchestratorError, OSError) as error:
        yield Halted(f"Run {folder.id} cannot go on at {socket.gethostname()}: {error}")
    else:
        if ended:
            yield RunEnded(folder)


def _train_with_restarts(
    run: Assignment, device: torch.device, share: Share, until_epoch: int | None
) -> Iterator[Event]:
    """Gives up after `cluster.max_restarts` restarts in a row that saved nothing."""
    config, restarts, saved = RunConfig.parse(run.config), 0, None
    while True:
        try:
            recorder = Recorder(run.folder, config)
            if recorder.code:  # The driver has trusted it.
                activate(Code.parse(recorder.code))
            with in_code_directory():
                yield from _train(recorder, device, share, until_epoch)
            return
        except WorkerLost as error:
            before, saved = saved, progress_of(run.folder)
            restarts = restarts + 1 if saved == before else 1
            if restarts > config.cluster.max_restarts:
                raise
            yield Notice(f"{error} Run {run.folder.id} goes on from its last checkpoint.")


def _train(
    recorder: Recorder, device: torch.device, share: Share, until_epoch: int | None
) -> Iterator[Event]:
    config, dataset = recorder.config, dataset_of(recorder)
    if config.trainer:
        latest = yield from recovered(recorder)
        yield from TrainerRun(recorder, dataset, until_epoch).train(latest, device)
        return
    with closing(build_engine(recorder, dataset, device, share)) as engine:
        if checkpoint := (yield from recovered(recorder)):
            engine.restore(checkpoint.weights(), checkpoint.training_state())
        elif recorder.start:
            engine.restore(reloaded(engine.model, recorder.start, config).weights)
        saver = MidwaySaver(recorder, engine, dataset)
        while (ending := recorder.reason_to_end()) is None:
            if until_epoch is not None and recorder.epoch >= until_epoch:
                return
            yield from saver.recover()
            trained, seconds = yield from timed(saver.train_epoch(), recorder)
            metrics = validated(trained, seconds + saver.correction, engine, dataset)
            if config.train.log_every:
                recorder.save_steps(engine.take_step_metrics())
            if ending := divergence(metrics, recorder):
                break
            line = recorder.save_epoch(metrics, dataset, engine.weights(), engine.training_state())
            yield EpochSaved(recorder.folder, line)
        yield from conclude(recorder, engine, dataset, ending)


def dataset_of(recorder: Recorder) -> Dataset:
    config, fingerprint = recorder.config, recorder.record.data_fingerprint
    key = repr((dataset_identity(config, recorder.start), fingerprint, recorder.code))
    if key not in _loaded:
        _loaded.clear()
        dataset = load_dataset(config, recorder.start)
        require_same_data(dataset, fingerprint, config)
        _loaded[key] = dataset
    return _loaded[key]


def recovered(recorder: Recorder) -> Generator[Event, None, Checkpoint | None]:
    checkpoint, went_back = recorder.recover()
    if went_back:
        yield Notice(went_back)
    if checkpoint:
        # A crash may have come between saving this epoch and reporting it.
        yield EpochSaved(recorder.folder, recorder.history[-1])
    return checkpoint


def timed(
    steps: Generator[Step, None, ResultT], recorder: Recorder
) -> Generator[Event, None, tuple[ResultT, float]]:
    """Runs an epoch, reporting progress now and then. The clock starts at its first `Step`."""
    began = reported = None
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return end.value, max(time.perf_counter() - (began or 0), 1e-9)
        now = time.perf_counter()
        began = began or now
        if now - (reported or began) > _PROGRESS_SECONDS:
            reported = now
            yield Progress(recorder.folder, recorder.epoch + 1, *step)


def validated(trained: Metrics, seconds: float, engine: Engine, dataset: Dataset) -> Metrics:
    """All of an epoch's metrics, given those of its training."""
    began = time.perf_counter()
    validation = _validation(engine, dataset) if math.isfinite(trained["train_loss"]) else {}
    return {
        **trained,
        **validation,
        "epoch_seconds": seconds + time.perf_counter() - began,
        "samples_per_second": len(dataset.train) / seconds,
    }


def _validation(engine: Engine, dataset: Dataset) -> Metrics:
    metrics = {f"val_{name}": value for name, value in engine.evaluate(dataset.val).items()}
    return {**metrics, "neg_loss": -metrics["val_loss"]}


def divergence(metrics: Metrics, recorder: Recorder) -> tuple[Ending, str] | None:
    for name in ("train_loss", "val_loss"):
        if not math.isfinite(metrics[name]):
            return "diverged", f"{name} became {metrics[name]} in epoch {recorder.epoch + 1}"
    return None


def conclude(
    recorder: Recorder, engine: Engine, dataset: Dataset, ending: tuple[Ending, str | None]
) -> Iterator[Event]:
    """Tests the best checkpoint, as it is on disk, and ends the run."""
    metrics: Metrics = {}
    best = recorder.best_checkpoint()
    if best and ending[0] != "diverged":
        unchanged = best is recorder.start and not recorder.config.eval_only
        engine.restore(
            reloaded(engine.model, best, recorder.config).weights if unchanged else best.weights()
        )
        if recorder.config.eval_only and dataset.val is not dataset.test:
            metrics = _validation(engine, dataset)
        if dataset.test is not None:
            metrics |= {f"test_{name}": v for name, v in engine.evaluate(dataset.test).items()}
        # Drawing takes longer than a small trial does; `eval` draws a trial's pictures.
        if recorder.record.trial is None:
            yield from _save_artifacts(recorder, engine)
    recorder.end(*ending, metrics)


def _save_artifacts(recorder: Recorder, engine: Engine) -> Iterator[Event]:
    try:
        files = engine.artifacts()
    except ImportError as error:
        yield Notice(f"No pictures were drawn: {error}.")
        return
    for name, content in files.items():
        replace_file(recorder.folder.artifacts / name, content)


def record_failure(folder: RunFolder, error: Exception) -> None:
    reason, trace = f"{type(error).__name__}: {error}", None
    if is_out_of_memory(error):
        reason = out_of_memory_reason(reason)
    elif isinstance(error, OrchestratorError):
        reason, trace = str(error), error.traceback if isinstance(error, UserCodeError) else None
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason = f"{error.strerror}. The last checkpoint is whole: free some space, then resume."
    elif active_code():
        trace = user_traceback(error)
    else:
        trace = "".join(traceback.format_exception(error))
    outcome = Outcome(status="failed", time=time.time(), reason=reason, traceback=trace)
    try:
        outcome.write(folder.path)
    except OSError:
        raise OrchestratorError(reason) from None
