"""What a worker does with a job: lock its runs, train them, record failures."""

import gc
import socket
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache

from orchestrator.errors import (
    BadInput,
    Interrupted,
    Locked,
    OrchestratorError,
    StorageError,
    WorkerLost,
    is_out_of_memory,
)
from orchestrator.run import loop
from orchestrator.run.events import (
    Assignment,
    Event,
    Halted,
    Job,
    Notice,
    RunEnded,
    WorkerResources,
)
from orchestrator.run.recorder import Recorder, record_failure
from orchestrator.run.runner import Runner
from orchestrator.store.runs import RunFolder, gpu_seconds
from orchestrator.trainables import trainable_of
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate, in_code_directory
from orchestrator.usercode.settings import default_variables
from orchestrator.waiting import Waiting

# A full collection takes about a tenth of a second. A short trial's objects are still young.
_LONG_TRIAL_SECONDS = 3
# By default TensorFlow and JAX take most of a card as they start.
_SPARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def work(job: Job, resources: WorkerResources) -> Generator[Event, None, None]:
    """For a job that has its process to itself."""
    resources = replace(resources, cards=job.cards)

    def gpu_clock() -> float:
        return job.clock() if job.clock else time.monotonic() * resources.gpus * resources.workers

    with (
        default_variables(_SPARING if job.is_sparing else {}),
        trainable_of(job.runs[0].config).runner_class().claim(resources) as device,
        closing(Worker(job, resources, device, gpu_clock).train()) as events,
    ):
        yield from (event for event in events if not isinstance(event, Waiting))


class Worker:
    def __init__(
        self,
        job: Job,
        resources: WorkerResources,
        device: str,
        gpu_clock: Callable[[], float],
        excuse: Callable[[BaseException], None] = lambda error: None,
    ) -> None:
        """`excuse` sees a run's error first, and raises if the run is not to blame for it."""
        self._job, self._resources, self._device, self._excuse = job, resources, device, excuse
        self._trainable = trainable_of(job.runs[0].config)
        has_gpu = resources.gpus and (device != "cpu" or resources.workers > 1)
        self._gpu_clock = gpu_clock if has_gpu else None
        # What the clock showed, or would have, when each run had cost nothing.
        self._origins: dict[RunFolder, float] = {}

    def train(self) -> Generator[Event, None, None]:
        """Whatever goes wrong in a run becomes its outcome, or else halts the driver."""
        job, resources = self._job, self._resources
        if resources.gpus and not self._gpu_clock:
            yield from _no_cuda()
        # A resume may have added any of these to a sweep that began fused.
        saves_mid_epoch = job.runs[0].config.get("checkpoint", {}).get("every_minutes")
        can_stack = self._device == "cpu" and resources.workers == 1 and not saves_mid_epoch
        if (
            job.fused
            and can_stack
            and (yield from self._see_through(self._trainable.stacked_runner_class(), job.runs))
        ):
            return
        for run in job.runs:
            yield from self._see_through(self._trainable.runner_class(), [run])

    def _see_through(
        self, runner: type[Runner], runs: Sequence[Assignment]
    ) -> Generator[Event, None, bool]:
        """Returns False if the runs have to go on one by one."""
        try:
            with _collected_afterwards(), ExitStack() as locks:
                for run in runs:
                    locks.enter_context(run.folder.writing())
                live = [run for run in runs if run.folder.outcome() is None]
                yield from (RunEnded(run.folder) for run in runs if run not in live)
                try:
                    if live:
                        yield from self._train_with_restarts(runner, live)
                except (Interrupted, Locked, StorageError):
                    raise
                except (Exception, SystemExit) as error:
                    self._excuse(error)
                    # A smaller model may fit, and damaged files should fail only their own run.
                    if len(runs) > 1 and (is_out_of_memory(error) or isinstance(error, BadInput)):
                        yield Notice(f"{len(runs)} fused trials go on one by one, after: {error}")
                        return False
                    for run in live:
                        if run.folder.outcome() is None:
                            record_failure(run.folder, error, self._gpu_seconds(run.folder))
                            yield RunEnded(run.folder)
        except (OrchestratorError, OSError) as error:
            yield Halted(f"Run {runs[0].folder.id} cannot go on at {socket.gethostname()}: {error}")
        return True

    def _gpu_seconds(self, run: RunFolder) -> float | None:
        origin = self._origins.get(run)
        return self._gpu_clock() - origin if self._gpu_clock and origin is not None else None

    def _train_with_restarts(self, runner: type[Runner], runs: list[Assignment]) -> Iterator[Event]:
        """Gives up after `cluster.max_restarts` restarts in a row that saved nothing."""
        restarts, saved = 0, None
        parse, saves = self._trainable.config_class().parse, self._trainable.SAVES_CHECKPOINTS
        while True:
            recorders = [
                Recorder(run.folder, parse(run.config), saves, self._gpu_clock) for run in runs
            ]
            first = recorders[0]
            if self._gpu_clock:
                self._origins[first.folder] = self._gpu_clock() - gpu_seconds(first.history)
            if first.code:  # The driver has trusted it.
                activate(Code.parse(first.code))
            try:
                with (
                    in_code_directory(),
                    closing(first.checkpointer),
                    closing(runner(recorders, self._resources, self._device)) as it,
                ):
                    return (yield from loop.train(it, recorders, self._job))
            except WorkerLost as error:
                before, saved = saved, first.folder.progress()
                restarts = restarts + 1 if saved == before else 1
                if restarts > first.config.cluster.max_restarts:
                    raise
                yield Notice(f"{error} Run {first.folder.id} goes on from its last checkpoint.")


@contextmanager
def _collected_afterwards() -> Iterator[None]:
    """Or else a trial's tensors, held by reference cycles, would add to the next trial's memory."""
    began = time.monotonic()
    yield
    gc.collect(2 if time.monotonic() - began > _LONG_TRIAL_SECONDS else 1)


@cache
def _no_cuda() -> Iterator[Notice]:
    """Cached, so that it is used up after a worker's first trial."""
    from orchestrator.training.gpus import no_gpu_notice

    yield Notice(no_gpu_notice())
