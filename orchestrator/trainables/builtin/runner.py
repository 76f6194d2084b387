"""The built-in loop's runner: an engine trains the config's model on the config's data."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from orchestrator.config.run import RunConfig
from orchestrator.cuda import Lane, is_cuda
from orchestrator.nets.fitted import completed
from orchestrator.optim.schedules import NO_SERIES, Series
from orchestrator.run.events import Event, Notice, Progress, WorkerResources
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import replace_file
from orchestrator.store.paths import is_local
from orchestrator.store.runs import STEP, steps_done
from orchestrator.trainables.builtin.baseline import baseline_metrics
from orchestrator.trainables.builtin.build import build_setup, load_dataset
from orchestrator.trainables.builtin.mid_epoch import MidEpochSaver
from orchestrator.trainables.builtin.reloading import reloaded, scores_validation
from orchestrator.trainables.pytorch.runner import PyTorchRunner
from orchestrator.training.engine import Engine, Metrics, Past, Position, Setup, State
from orchestrator.training.hardware import claim
from orchestrator.training.staging import Staging
from orchestrator.training.timeline import Timeline
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code, users_targets
from orchestrator.usercode.importing import activate, active_code, in_code_directory
from orchestrator.waiting import Waiting

ResultT = TypeVar("ResultT")

_PROGRESS_SECONDS = 0.25
# By sweep, since its trials would all say the same.
_said: defaultdict[str, set[str]] = defaultdict(set)


class BuiltIn(PyTorchRunner):
    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        setup = build_setup(self.config, self.dataset, self.device, self.run.start)
        in_step = self.config.model_dump(include={"model": True, "optim": True, "task": {"loss"}})
        self.setup = replace(setup, own_code=tuple(users_targets(in_step)))
        self.engine = self._build_engine()
        if is_cuda(self.device) and self.may_save_in_background:
            self.run.checkpointer.stage = Staging(self.device)

    @property
    def may_save_in_background(self) -> bool:
        """A client of remote storage may draw from the generators of the user's code."""
        return not active_code() or is_local(self.run.folder.path)

    @staticmethod
    @contextmanager
    def claim(resources: WorkerResources) -> Iterator[str]:
        """No graph can be captured on the default stream, so a trial on its own has a lane too."""
        with PyTorchRunner.claim(resources) as name:
            if not is_cuda(device := torch.device(name)):
                yield name
                return
            with closing(Lane(device)) as lane, lane.entered():
                yield name

    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:
        if self.config.train.log_every:
            run.folder.forget_steps_after(run.epoch)
        if checkpoint:
            self.engine.load_state_dict(State(checkpoint.weights(), checkpoint.training_state()))
        elif run.start:
            weights = reloaded(self.engine.model, run.start, self.config).weights
            self.engine.load_state_dict(State(weights))

    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        run, engine = self.run, self.engine
        saver = MidEpochSaver(run, engine, self.config.train)
        yield from saver.recover()
        yield from self._notices()
        steps = saver.train_epoch(Past(steps_done(run.history), self._series()))
        trained, seconds = yield from timed(steps, run)
        metrics = yield from self.validated(trained, seconds + saver.correction)
        yield from self._notices()
        if self.config.steps:
            timeline = Timeline(self.config.train, self.dataset.train)
            done = timeline.before_report(run.epoch + 1, steps_done(run.history))
            metrics["samples_per_second"] *= timeline.examples(done) / len(self.dataset.train)
            metrics[STEP] = done.stop
        if self.config.train.log_every:
            run.save_steps(engine.take_step_metrics())
        state = engine.state_dict()
        return {run: Epoch(metrics, state.weights, state.training)}

    def _notices(self) -> Iterator[Notice]:
        said = _said[self.run.record.trial.sweep] if self.run.record.trial else set()
        for text in self.engine.take_notices():
            if text not in said:
                said.add(text)
                yield Notice(text)

    def validated(self, trained: Metrics, seconds: float) -> Generator[Event, None, Metrics]:
        """All of an epoch's metrics, given those of its training."""
        began = time.perf_counter()
        wanted = self.config.validates and math.isfinite(trained["train_loss"])
        validation = (yield from self._validation()) if wanted else {}
        return {
            **trained,
            **validation,
            "epoch_seconds": seconds + time.perf_counter() - began,
            "samples_per_second": len(self.dataset.train) / seconds,
        }

    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        """Tests the best checkpoint, as it is on disk."""
        engine, dataset, config = self.engine, self.dataset, self.config
        best, metrics = run.best_checkpoint(), {}
        if best is None or end.status == "diverged":
            return end
        if best is run.start and not config.eval_only:
            engine.load_state_dict(State(reloaded(engine.model, best, config).weights))
        else:
            engine.load_state_dict(State(completed(engine.model, best.weights())))
        apart = config.eval_only and dataset.val is not dataset.test
        if apart and scores_validation(config, dataset, best):
            metrics = yield from self._validation()
        if dataset.test is not None:
            scores = yield from engine.evaluate(dataset.test)
            metrics |= {f"test_{name}": value for name, value in scores.items()}
        # These take longer than a small trial does; `eval` draws a trial's pictures.
        if run.record.trial is None:
            yield from self._save_artifacts()
            metrics |= baseline_metrics(config, self.setup.task, dataset, self.resources.threads)
        return replace(end, metrics=metrics)

    def close(self) -> None:
        self.engine.close()

    def _series(self) -> Series:
        objective = self.config.objective
        watched = self.config.schedule.watched(
            objective.metric, "max" if objective.sign > 0 else "min"
        )
        if watched is None:
            return NO_SERIES
        values = (line.get(watched[0]) for line in self.run.history)
        return Series(tuple(math.nan if value is None else value for value in values), watched[1])

    def _validation(self) -> Generator[Event, None, Metrics]:
        scores = yield from self.engine.evaluate(self.dataset.val)
        metrics = {f"val_{name}": value for name, value in scores.items()}
        return {**metrics, "neg_loss": -metrics["val_loss"]}

    def _save_artifacts(self) -> Iterator[Event]:
        try:
            files = self.engine.artifacts()
        except ImportError as error:
            yield Notice(f"No pictures were drawn: {error}.")
            return
        for name, content in files.items():
            replace_file(self.run.folder.artifacts / name, content)

    def _build_engine(self) -> Engine:
        """The config's own, or the same on several workers."""
        config, resources, run = self.config, self.resources, self.run
        if resources.workers == 1:
            return config.engine.build(self.setup)
        from orchestrator.training.data_parallel.engine import ParallelEngine
        from orchestrator.training.data_parallel.worker_group import WorkerGroup

        order = (config.to_tree(), run.code, run.start, self.dataset.fingerprint, resources)
        return ParallelEngine(
            self.setup,
            WorkerGroup(resources.workers, resources.cpus, resources.gpus, resources.cards),
            partial(_worker_setup, *order),
            pause_seconds=60 * (config.checkpoint.every_minutes or math.inf),
        )


def _worker_setup(
    tree: Tree,
    code: Tree | None,
    start: Checkpoint | None,
    fingerprint: str,
    resources: WorkerResources,
) -> Setup:
    """Runs in each of several workers, which reads the data but never the run's folder."""
    device, config = claim(resources.threads, resources.gpus), RunConfig.parse(tree)
    if code:  # The driver has trusted it.
        activate(Code.parse(code))
    with in_code_directory():
        return build_setup(config, load_dataset(config, start, fingerprint), device, start)


def timed(
    steps: Generator[Position | Waiting, None, ResultT], run: Recorder
) -> Generator[Event, None, tuple[ResultT, float]]:
    """Runs an epoch, reporting progress now and then. The clock starts at its first `Position`."""
    began = reported = None
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return end.value, max(time.perf_counter() - (began or 0), 1e-9)
        if isinstance(step, Waiting):
            yield step
            continue
        now = time.perf_counter()
        began = began or now
        if now - (reported or began) > _PROGRESS_SECONDS:
            reported = now
            yield Progress(run.folder, run.epoch + 1, *step)
