"""The one epoch loop. Nothing here needs PyTorch."""

import math
from collections.abc import Iterator

from orchestrator.run.events import EpochSaved, Event, Notice, RunEnded
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.run.runner import Runner


def train(runner: Runner, runs: list[Recorder], until_epoch: int | None) -> Iterator[Event]:
    """Takes the runs from wherever their folders stand to their ends, or to a pause."""
    for run in runs:
        yield from _restore(runner, run)

    while True:
        for run in _live(runs):
            if end := End("finished") if runner.is_exhausted else run.reason_to_end():
                yield from _end(runner, run, end)
        if not (live := _live(runs)):
            return

        # After a crash between the saves of a stacked model's runs, those behind catch up first.
        done = min(run.epoch for run in live)
        behind = [run for run in live if run.epoch == done]
        if until_epoch is not None and done >= until_epoch and runner.pause(behind[0]):
            return

        epochs = yield from runner.train_epoch(behind)

        for run, epoch in epochs.items():
            if end := _divergence(runner, run, epoch):
                yield from _end(runner, run, end)
            else:
                run.save_epoch(epoch)
        saved = _live(list(epochs))
        for run in saved:
            more_follow = run is not saved[-1]
            yield EpochSaved(run.folder, run.history[-1], more_follow, runner.can_pause(run))


def _live(runs: list[Recorder]) -> list[Recorder]:
    return [run for run in runs if not run.has_ended]


def _restore(runner: Runner, run: Recorder) -> Iterator[Event]:
    checkpoint, went_back = run.recover()
    if went_back:
        yield Notice(went_back)
    runner.restore(run, checkpoint)
    if run.history:
        # A crash may have come between saving this epoch and reporting it.
        yield EpochSaved(run.folder, run.history[-1], resumable=runner.can_pause(run))


def _divergence(runner: Runner, run: Recorder, epoch: Epoch) -> End | None:
    for name in runner.vital_metrics:
        if not math.isfinite(value := epoch.metrics.get(name, 0)):
            return End("diverged", f"{name} became {value} in epoch {run.epoch + 1}")
    return None


def _end(runner: Runner, run: Recorder, end: End) -> Iterator[Event]:
    run.end((yield from runner.conclude(run, end)))
    yield RunEnded(run.folder)
