"""The one epoch loop. Nothing here needs PyTorch."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from orchestrator.run.events import EpochSaved, Event, Job, Notice, RunEnded
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.run.runner import Runner
from orchestrator.waiting import Waiting


def train(runner: Runner, runs: list[Recorder], job: Job) -> Iterator[Event]:
    """Takes the runs from wherever their folders stand to their ends, or to a pause."""
    runner.until_epoch = job.until_epoch
    for run in runs:
        yield from _restore(runner, run, job)

    while True:
        for run in _live(runs):
            if end := End("finished") if runner.is_exhausted else run.reason_to_end():
                yield from _reports(runner, [run], flush=True)
                yield from _end(runner, run, end)
        if not (live := _live(runs)):
            return

        # After a crash between the saves of a stacked model's runs, those behind catch up first.
        done = min(run.epoch for run in live)
        behind = [run for run in live if run.epoch == done]
        if job.until_epoch is not None and done >= job.until_epoch and runner.pause(behind[0]):
            yield from _reports(runner, live, flush=True)
            return

        epochs = yield from _train_epoch(runner, behind)

        for run, epoch in epochs.items():
            yield from _written(runner, run)
            if end := _divergence(runner, run, epoch):
                run.keep_unsaved_lines()
                yield from _end(runner, run, end)
            else:
                run.add_epoch(epoch)
        going_on = _live(list(epochs))
        is_rung = any(run.epoch in job.rungs for run in going_on)
        yield from _reports(runner, going_on, flush=is_rung, is_rung=is_rung)


def _live(runs: list[Recorder]) -> list[Recorder]:
    return [run for run in runs if not run.has_ended]


def _restore(runner: Runner, run: Recorder, job: Job) -> Iterator[Event]:
    checkpoint, went_back = run.recover()
    if went_back:
        yield Notice(went_back)
    runner.restore(run, checkpoint)
    if run.history:
        # A crash may have come between saving this epoch and reporting it.
        yield EpochSaved(run.folder, run.history[-1], run.epoch in job.rungs, runner.can_pause(run))


def _train_epoch(
    runner: Runner, runs: list[Recorder]
) -> Generator[Event, None, dict[Recorder, Epoch]]:
    """Reports the epoch before it as soon as that is on the disk."""
    with closing(runner.train_epoch(runs)) as training:
        while True:
            try:
                event = next(training)
            except StopIteration as end:
                epochs: dict[Recorder, Epoch] = end.value
                return epochs
            yield from _reports(runner, runs)
            yield event


def _written(runner: Runner, run: Recorder) -> Iterator[Event]:
    if not run.checkpointer.is_idle():
        yield Waiting(run.checkpointer.is_idle)
    run.checkpointer.wait()
    yield from _reports(runner, [run])


def _reports(
    runner: Runner, runs: list[Recorder], flush: bool = False, is_rung: bool = False
) -> Iterator[Event]:
    """Of the epochs that are durable. With `flush`, all of them are made so first."""
    for run in runs if flush else ():
        if run.has_unsaved:
            yield from _written(runner, run)
            run.save()
        if not run.checkpointer.is_idle():
            yield Waiting(run.checkpointer.is_idle)
        run.checkpointer.wait()
    saved = [
        EpochSaved(run.folder, line, resumable=runner.can_pause(run))
        for run in runs
        for line in run.take_durable_lines()
    ]
    if is_rung:  # The driver hears all the members of a stack before it answers.
        saved[-1] = replace(saved[-1], awaits_decision=True)
    yield from saved


def _divergence(runner: Runner, run: Recorder, epoch: Epoch) -> End | None:
    for name in runner.vital_metrics:
        if not math.isfinite(value := epoch.metrics.get(name, 0)):
            return End("diverged", f"{name} became {value} in epoch {run.epoch + 1}")
    return None


def _end(runner: Runner, run: Recorder, end: End) -> Iterator[Event]:
    run.end((yield from runner.conclude(run, end)))
    yield RunEnded(run.folder)
