"""What a worker does with a job: lock its runs, train them, record failures."""

import gc
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache

from orchestrator.errors import (
    BadInput,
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
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import Trainable
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate, in_code_directory

# A full collection takes about a tenth of a second. A short trial's objects are still young.
_LONG_TRIAL_SECONDS = 3


def work(job: Job, resources: WorkerResources) -> Generator[Event, None, None]:
    """Whatever goes wrong in a run becomes its outcome, or else halts the driver."""
    config = job.runs[0].config
    trainable = trainable_of(config)
    runner = trainable.runner_class()
    with runner.claim(resources) as device:
        if resources.gpus and resources.workers == 1 and device == "cpu":
            yield from _no_cuda()
        worker = _Worker(trainable, resources, device, job.until_epoch)
        # A resume may have added either setting to a sweep that began fused.
        saves_mid_epoch = config.get("checkpoint", {}).get("every_minutes")
        is_stacked = job.fused and resources.workers == 1 and not saves_mid_epoch
        if is_stacked and (
            yield from worker.see_through(trainable.stacked_runner_class(), job.runs)
        ):
            return
        for run in job.runs:
            yield from worker.see_through(runner, [run])


class _Worker:
    def __init__(
        self, trainable: Trainable, resources: WorkerResources, device: str, until_epoch: int | None
    ) -> None:
        self._trainable = trainable
        self._resources, self._device, self._until_epoch = resources, device, until_epoch

    def see_through(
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
                except (Locked, StorageError):
                    raise
                except (Exception, SystemExit) as error:
                    # A smaller model may fit, and damaged files should fail only their own run.
                    if len(runs) > 1 and (is_out_of_memory(error) or isinstance(error, BadInput)):
                        yield Notice(f"{len(runs)} fused trials go on one by one, after: {error}")
                        return False
                    for run in live:
                        if run.folder.outcome() is None:
                            record_failure(run.folder, error)
                            yield RunEnded(run.folder)
        except (OrchestratorError, OSError) as error:
            yield Halted(f"Run {runs[0].folder.id} cannot go on at {socket.gethostname()}: {error}")
        return True

    def _train_with_restarts(self, runner: type[Runner], runs: list[Assignment]) -> Iterator[Event]:
        """Gives up after `cluster.max_restarts` restarts in a row that saved nothing."""
        restarts, saved = 0, None
        parse, saves = self._trainable.config_class().parse, self._trainable.SAVES_CHECKPOINTS
        while True:
            recorders = [Recorder(run.folder, parse(run.config), saves) for run in runs]
            first = recorders[0]
            if first.code:  # The driver has trusted it.
                activate(Code.parse(first.code))
            try:
                with (
                    in_code_directory(),
                    closing(runner(recorders, self._resources, self._device)) as it,
                ):
                    return (yield from loop.train(it, recorders, self._until_epoch))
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
