"""What the driver asks of a worker, and what the worker tells it."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import TypeAlias

from orchestrator.redact import redact
from orchestrator.run.share_clock import ShareClock
from orchestrator.store.runs import EpochLine, RunFolder
from orchestrator.trees import Tree
from orchestrator.waiting import Waiting

EVERY_EPOCH = range(1, 1 << 62)


@dataclass(frozen=True)
class Assignment:
    folder: RunFolder
    # The folder's copy has had its credentials removed.
    config: Tree

    def __post_init__(self) -> None:
        # Tune writes each job to disk, and only the driver talks to MLflow.
        config = {k: redact(v) if k == "tracking" else v for k, v in self.config.items()}
        object.__setattr__(self, "config", config)


@dataclass(frozen=True)
class Job:
    """A run, or several that train as one stacked model."""

    runs: tuple[Assignment, ...]
    # Pause after this epoch, without ending the runs.
    until_epoch: int | None = None
    # The driver sees these epochs before the next one starts, and may ask for a stop.
    rungs: Container[int] = ()
    fused: bool = False
    # The most jobs that its card may have, after trouble in a larger company.
    most_lanes: int | None = None
    # After `seconds` its sweep's time is over. From then on, a run that is silent for `grace`
    # seconds, and for longer than is its habit, counts as hung and is ended.
    seconds: float = math.inf
    # As CUDA_VISIBLE_DEVICES names them, if the driver has chosen them and not Ray.
    cards: tuple[str, ...] = ()
    # The bytes of those that other programs held as it was placed.
    others: int = 0
    # Counts its seconds of a card on which processes come and go.
    clock: ShareClock | None = None
    # It has to leave the memory that it does not need to others.
    is_sparing: bool = False
    grace: float = 0


@dataclass(frozen=True)
class WorkerResources:
    """What each of the workers that train one model has to itself."""

    cpus: float
    gpus: float
    workers: int = 1
    # As in `Job.cards`.
    cards: tuple[str, ...] = ()

    @property
    def threads(self) -> int:
        return max(int(self.cpus), 1)


@dataclass(frozen=True)
class Progress:
    run: RunFolder
    epoch: int
    done: int
    total: int


@dataclass(frozen=True)
class Output:
    """What a script has written, for a single run. With no text, it says that time has passed."""

    run: RunFolder
    text: str


@dataclass(frozen=True)
class EpochSaved:
    run: RunFolder
    line: EpochLine
    # The job goes on only once the driver has heard this.
    awaits_decision: bool = False
    # The run could pause here, and go on later.
    resumable: bool = True


@dataclass(frozen=True)
class RunEnded:
    """The run's folder has an outcome."""

    run: RunFolder


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Halted:
    """The worker cannot write to the run's folder, or no longer may. The driver stops."""

    reason: str


# `Waiting` stays in the worker.
Event: TypeAlias = Progress | Output | EpochSaved | RunEnded | Notice | Halted | Waiting


def awaits_decision(event: object) -> bool:
    return isinstance(event, EpochSaved) and event.awaits_decision
