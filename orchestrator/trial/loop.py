"""The one epoch loop, under every kind of trial and every engine."""

import math
from collections.abc import Iterator

from orchestrator.errors import OrchestratorError
from orchestrator.trial.events import EpochSaved, Event, Notice, RunEnded
from orchestrator.trial.kind import Kind
from orchestrator.trial.recorder import End, Epoch, Recorder


def train(kind: Kind, runs: list[Recorder], until_epoch: int | None) -> Iterator[Event]:
    """Takes the runs from wherever their folders stand to their ends, or to a pause."""
    for run in runs:
        yield from _restore(kind, run)

    while True:
        for run in _live(runs):
            if end := End("finished") if kind.is_exhausted else run.reason_to_end():
                yield from _end(kind, run, end)
        if not (live := _live(runs)):
            return

        # After a crash between the saves of a stacked model's runs, those behind catch up first.
        done = min(run.epoch for run in live)
        behind = [run for run in live if run.epoch == done]
        if until_epoch is not None and done >= until_epoch and _can_pause(kind, behind[0]):
            return

        epochs = yield from kind.train_epoch(behind)

        for run, epoch in epochs.items():
            if end := _divergence(kind, run, epoch):
                yield from _end(kind, run, end)
            else:
                run.save_epoch(epoch)
        saved = _live(list(epochs))
        for run in saved:
            more_follow = run is not saved[-1]
            yield EpochSaved(run.folder, run.history[-1], more_follow, kind.can_pause(run))


def _live(runs: list[Recorder]) -> list[Recorder]:
    return [run for run in runs if not run.has_ended]


def _restore(kind: Kind, run: Recorder) -> Iterator[Event]:
    checkpoint, went_back = run.recover()
    if went_back:
        yield Notice(went_back)
    kind.restore(run, checkpoint)
    if run.history:
        # A crash may have come between saving this epoch and reporting it.
        yield EpochSaved(run.folder, run.history[-1], resumable=kind.can_pause(run))


def _can_pause(kind: Kind, run: Recorder) -> bool:
    """One that cannot goes on, unless it has to hand its state to another trial."""
    if not kind.can_pause(run) and run.record.trial and run.record.trial.evolves:
        raise OrchestratorError(
            "sweep.scheduler=pbt passes state between trials, and the function reported none. "
            "Use context.report(metrics, state)."
        )
    return kind.can_pause(run)


def _divergence(kind: Kind, run: Recorder, epoch: Epoch) -> End | None:
    for name in kind.vital_metrics:
        if not math.isfinite(value := epoch.metrics.get(name, 0)):
            return End("diverged", f"{name} became {value} in epoch {run.epoch + 1}")
    return None


def _end(kind: Kind, run: Recorder, end: End) -> Iterator[Event]:
    run.end((yield from kind.conclude(run, end)))
    yield RunEnded(run.folder)
