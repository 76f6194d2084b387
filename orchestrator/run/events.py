"""What the driver asks of a worker, and what the worker tells it."""

from dataclasses import dataclass
from typing import TypeAlias

from orchestrator.redact import redact
from orchestrator.store.runs import EpochLine, RunFolder
from orchestrator.trees import Tree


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
    """One Tune trial's work: a run, or several that train as one stacked model."""

    runs: tuple[Assignment, ...]
    # Pause after this epoch, without ending the runs.
    until_epoch: int | None = None
    # The driver sees each epoch before the next one starts, and may ask for a stop.
    lockstep: bool = False
    fused: bool = False


@dataclass(frozen=True)
class WorkerResources:
    """What each of the workers that train one model has to itself."""

    cpus: float
    gpus: float
    workers: int = 1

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
    """What a command has written, for a single run. With no text, it says that time has passed."""

    run: RunFolder
    text: str


@dataclass(frozen=True)
class EpochSaved:
    run: RunFolder
    line: EpochLine
    # Other members of a stacked model are about to report the same epoch.
    more_follow: bool = False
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


Event: TypeAlias = Progress | Output | EpochSaved | RunEnded | Notice | Halted
