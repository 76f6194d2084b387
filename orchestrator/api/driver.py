"""What training a run and running a sweep share: ownership, tracking and dispatch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from orchestrator.config.run import RunConfig
from orchestrator.launch.dispatch import Dispatcher, Plan
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Grant
from orchestrator.store.lookup import Stored
from orchestrator.sweeps.study import Study
from orchestrator.tracking.target import Target
from orchestrator.tracking.tracker import Tracker
from orchestrator.trial.events import EpochSaved, Event, Notice, RunEnded


@dataclass(frozen=True)
class Started:
    """The folder exists, and work on it begins."""

    folder: Stored
    config: RunConfig
    grant: Grant
    # A sweep's trials, which change as it runs.
    study: Study | None = None


Listener: TypeAlias = Callable[[Event | Started], None]


def silent(event: Event | Started) -> None:
    pass


@contextmanager
def tracked(folder: Stored, target: Target, listener: Listener, new: bool) -> Iterator[Tracker]:
    with Tracker(target, lambda text: listener(Notice(text))) as tracker:
        tracker.touch(folder, new)
        yield tracker


def drive(
    plan: Plan, started: Started, launcher: Launcher, tracker: Tracker, listener: Listener
) -> None:
    def report(event: Event) -> None:
        if isinstance(event, EpochSaved | RunEnded):
            tracker.touch(event.run)
        listener(event)

    listener(started)
    launcher.run(Dispatcher(plan, report, started.config.cluster.max_restarts), started.grant)
