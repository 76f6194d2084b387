"""The user's own training function as a trial: each of its reports is an epoch."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, TypeAlias

import torch

from orchestrator.errors import BadInput, OrchestratorError, suggest
from orchestrator.run.events import EpochSaved, Event, Notice, WorkerResources
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import TRAINING_STATE, Checkpoint
from orchestrator.store.files import working_copy
from orchestrator.store.runs import BOOKKEEPING, Cause
from orchestrator.trainables import trainable_of
from orchestrator.trainables.function.capture import Capture
from orchestrator.trainables.function.config import FunctionConfig
from orchestrator.trainables.function.context import Context
from orchestrator.trainables.pytorch.runner import PyTorchRunner
from orchestrator.training.engine import Metrics
from orchestrator.usercode.randomness import seed_everything
from orchestrator.usercode.serialising import pack, unpack
from orchestrator.usercode.tracebacks import user_errors

_LAYOUT = "layout"
# A metric of an epoch that the function gave another number than the record does.
_OWN_EPOCH = "own_epoch"
_LONGEST_NAME = 200
_UNWINDING_SECONDS = 10
_SAY_WHICH = "If it resumes from its own files, call context.report(metrics, epoch=N)."
# The metrics and the state, as the function gave them.
_Report: TypeAlias = tuple[Any, Any]


def reported_state(checkpoint: Checkpoint) -> Any:
    if not _has_state(checkpoint):
        raise BadInput(f"{checkpoint.path} holds no state: the function reported none with it.")
    return unpack(checkpoint.weights(), checkpoint.training_state()[_LAYOUT])


def _has_state(checkpoint: Checkpoint) -> bool:
    return TRAINING_STATE in checkpoint.manifest.checksums


class FunctionRunner(PyTorchRunner):
    config: FunctionConfig

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        self.vital_metrics = (*self.vital_metrics, self.config.objective.metric)
        self._reports = self._call()
        # A debugger needs the terminal, and `trial.isolate=false` is what a sweep sets for one.
        shown = self.run.record.trial is None or not self.config.trial.isolate
        self._output = Capture(self.run.folder, shown)
        self._source: Checkpoint | None = None
        self._returned: Metrics = {}
        # Of a resumed function that does not say which epoch it is in: its reports, the epochs
        # that were on record before them, and how many of those it has reported differently.
        self._unnumbered: list[Metrics] = []
        self._recorded = self._differing = 0
        self._is_closed = False

    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:
        folder = run.folder
        earlier = (Checkpoint.open(folder.epoch_path(n)) for n in reversed(folder.saved_epochs()))
        found = next((c for c in (checkpoint, *earlier) if c and _has_state(c)), None)
        self._source = found or run.start
        run.kept_epoch = found.manifest.epoch if found else 0
        self._recorded = run.epoch

    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        run, began = self.run, time.perf_counter()
        if (report := self._next_report()) is None and run.epoch:
            yield from self._settle_unnumbered()
            return {}
        if not (report or self._returned):
            raise BadInput(
                "trainer: the function returned without a result. Call "
                "context.report({'val_loss': ...}) after each epoch."
            )
        # What it returns is its one report, if it made none.
        given, state = report or (self._returned, None)
        metrics = self._completed(_numbers(given), time.perf_counter() - began)
        if state is None:
            return {run: Epoch(metrics)}
        tensors, layout = pack(state)
        run.kept_epoch = run.epoch + 1
        return {run: Epoch(metrics, tensors, {_LAYOUT: layout})}

    def can_pause(self, run: Recorder) -> bool:
        return run.kept_epoch == run.epoch

    def pause(self, run: Recorder) -> bool:
        if not self.can_pause(run) and run.record.trial and run.record.trial.evolves:
            raise OrchestratorError(
                f"sweep.scheduler={self.config.sweep.scheduler} passes state between trials, and "
                "the function reported none. Use context.report(metrics, state)."
            )
        return self.can_pause(run)

    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        # After its last epoch the function goes on, to whatever it does at its end.
        if end.status == "finished" and not self.is_exhausted and self._next_report():
            end = End("stopped", "it reported past train.epochs", Cause.PAST_EPOCHS)
        if self._differing and not run.kept_epoch and end.status != "diverged":
            self._keep_last_call(is_final=end.cause in (None, Cause.PATIENCE, Cause.PAST_EPOCHS))
        self.close()  # Only now has the function closed its files.
        yield from ()
        return replace(end, metrics=self._final(run)) if end.status == "finished" else end

    def _keep_last_call(self, is_final: bool) -> None:
        """Its first reports differ from the record, which may be that of a model that is gone."""
        run, score = self.run, self.config.objective.of_epochs.score
        reports = [self._completed(metrics, 0) for metrics in self._unnumbered]
        started_over = self._recorded + len(reports) > self.config.train.epochs
        earlier = max(map(score, run.history[: self._recorded]))
        matters = self.config.objective.at == "best" and earlier > max(map(score, reports))
        if is_final and matters and not started_over:
            raise BadInput(
                "trainer: its best score is from before it was resumed, and it is not known "
                "whether it went on from there or started over. Number its reports, with "
                "context.report(metrics, epoch=N), and `retrain` it."
            )
        run.forget_from(0)
        for metrics in reports[: self.config.train.epochs]:
            run.save_epoch(Epoch(metrics))

    def _final(self, run: Recorder) -> Metrics:
        """Nothing that it returns takes the place of the best epoch's value."""
        reported = run.history[run.best_epoch - 1] if run.history else {}
        return {
            f"final_{name}" if reported.get(name, value) != value else name: value
            for name, value in self._returned.items()
        }

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with self._output, self._output.redirected():
                self._reports.close()

    def _next_report(self) -> _Report | None:
        with self._output.redirected():
            report = next(self._reports, None)
        self.is_exhausted = report is None
        return report

    def _call(self) -> Generator[_Report, None, None]:
        """Runs the function, which waits at each report until the next one is asked for."""
        run, config, trainer = self.run, self.config, self.config.trainer
        first = run.kept_epoch

        def load() -> Any:
            if run.kept_epoch > first:
                return reported_state(Checkpoint.open(run.folder.epoch_path(run.kept_epoch)))
            # A run that is reloaded may have been another trainable's.
            source = self._source
            return source and trainable_of(source.manifest.config).saved_state(source)

        def function(hand_over: Callable[[Any], None]) -> None:
            context: Context = Context(
                self.device,
                config.seed,
                self.dataset,
                artifacts,
                first,
                config.train.epochs,
                load,
                lambda *report: hand_over((context, *report)),
            )
            seed_everything(derive_seed(config.seed, "init"))
            train, returned = trainer.resolve("trainer"), None
            with user_errors(trainer.target):
                try:
                    returned = train(config.to_tree(), context)
                except SystemExit as error:  # As in `sys.exit(main())`.
                    if error.code not in (0, None):
                        raise
            self._returned = _numbers(returned) if isinstance(returned, Mapping) else {}
            # Its one result, from a second call, takes the place of the first call's.
            if run.epoch and not context.epoch and "val_loss" in self._returned:
                self._returned.setdefault("neg_loss", -self._returned["val_loss"])

        with (
            working_copy(run.folder.artifacts) as (artifacts, store_artifacts),
            closing(_callbacks_of(function)) as reports,
            # Being closed is a stop or a pause, after which the files are still to be stored.
            suppress(GeneratorExit),
        ):
            for context, given, state, own_epoch in reports:
                store_artifacts()
                metrics = _numbers(given)
                if own_epoch is None:
                    is_new = context.epoch > run.epoch
                    if self._recorded and not (
                        first or state is not None or context._counts_for_it
                    ):
                        self._note_unnumbered(metrics)
                else:
                    numbered = _numbers({_OWN_EPOCH: own_epoch})
                    last = run.history[-1].get(_OWN_EPOCH, run.epoch) if run.epoch else -math.inf
                    is_new = numbered[_OWN_EPOCH] > last
                    metrics |= numbered if own_epoch != run.epoch + 1 else {}
                # An epoch after the last saved state is trained again, but recorded only once.
                if is_new:
                    yield metrics, state

    def _note_unnumbered(self, metrics: Metrics) -> None:
        if (position := len(self._unnumbered)) < self._recorded:
            name = self.config.objective.metric
            now = self._completed(dict(metrics), 0)[name]
            self._differing += now != self.run.history[position].get(name)
        self._unnumbered.append(metrics)

    def _settle_unnumbered(self) -> Iterator[Event]:
        """Once the function has returned, its count of reports shows whether it had started over.

        It had not if they just fill train.epochs, or are too few to have come as far as before.
        """
        run, recorded, count = self.run, self._recorded, len(self._unnumbered)
        missing = self.config.train.epochs - recorded
        if not (self._differing and (count == missing or count < min(recorded, missing))):
            return
        yield Notice(f"Run {run.folder.id} went on by itself after epoch {recorded}. {_SAY_WHICH}")
        self._differing = 0
        run.forget_from(recorded)
        for metrics in self._unnumbered:
            run.save_epoch(Epoch(self._completed(metrics, 0)))
            yield EpochSaved(run.folder, run.history[-1], resumable=False)

    def _completed(self, metrics: Metrics, seconds: float) -> Metrics:
        if "val_loss" in metrics:
            metrics.setdefault("neg_loss", -metrics["val_loss"])
        metrics.setdefault("epoch_seconds", seconds)
        for name, key in self.config.objective.keys_by_metric.items():
            if name not in metrics:
                raise BadInput(
                    f"{key}: the function reported no '{name}', which runs are ranked by. "
                    f"Report val_loss, or set {key}. {suggest(name, metrics)}"
                )
        return metrics


def _numbers(given: Any) -> Metrics:
    if not isinstance(given, Mapping):
        raise BadInput(f"trainer: metrics are a dict of numbers, found a {type(given).__name__}.")
    metrics = {}
    for name, value in given.items():
        if name in BOOKKEEPING or not (
            str(name).isprintable() and 0 < len(str(name)) <= _LONGEST_NAME
        ):
            raise BadInput(
                f"trainer: the metric {name!r} needs another name: up to {_LONGEST_NAME} printable "
                f"characters, and none of {', '.join(BOOKKEEPING)}."
            )
        try:
            metrics[str(name)] = float(value.detach() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(
                f"trainer: the metric '{name}' is not one number: {value!r:.80}"
            ) from None
    return metrics


class _Stopped(BaseException):
    """Unwinds the function. It passes through `except Exception`."""


def _callbacks_of(function: Callable[[Callable[[Any], None]], Any]) -> Generator[Any, None, Any]:
    """Yields what `function` passes to its argument, and returns what it returns.

    It runs in a thread, but only while the consumer waits. Closing the generator stops it.
    """
    to_consumer: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    turn, stopping = threading.Semaphore(0), threading.Event()

    def hand_over(value: Any) -> None:
        if not stopping.is_set():
            to_consumer.put(("called", value))
            turn.acquire()
        if stopping.is_set():
            raise _Stopped

    def run() -> None:
        try:
            to_consumer.put(("returned", function(hand_over)))
        except BaseException as error:
            to_consumer.put(("raised", error))

    thread = threading.Thread(target=run, name="trainer", daemon=True)
    thread.start()
    try:
        while True:
            try:
                what, value = to_consumer.get()
            except KeyboardInterrupt:
                # Signals reach only the main thread, and the function may be far from a call.
                identity = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(_Stopped))
                raise
            if what == "returned":
                return value
            if what == "raised":
                raise value
            yield value
            turn.release()
    finally:
        stopping.set()
        turn.release()
        thread.join(_UNWINDING_SECONDS)
