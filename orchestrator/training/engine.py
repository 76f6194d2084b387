"""An engine trains one epoch at a time, and can save and restore all that it knows."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import torch
from pydantic import Field, PlainValidator, SerializeAsAny, model_validator
from torch import Tensor, nn

from orchestrator.data.dataset import Dataset, Split
from orchestrator.nets.network import Network
from orchestrator.optim.optimisers import OptimConfig
from orchestrator.optim.schedules import NO_SERIES, Schedule, Series
from orchestrator.optim.selection import Patterns
from orchestrator.schema import Config, ConfigRegistry, Count, Positive
from orchestrator.tasks.task import Task
from orchestrator.waiting import Waiting

Metrics: TypeAlias = dict[str, float]
Tensors: TypeAlias = dict[str, Tensor]

_EXTENSIONS = {"steps", "trainable", "freeze", "accumulate", "ema", "log_every", "all_data"}


class TrainConfig(Config):
    epochs: Count
    # A length in updates of the weights, which takes the place of `epochs`.
    steps: Count | None = None
    # The updates between two reports, each of which then counts as an epoch does.
    eval_every: Count | None = None
    batch_size: Count
    eval_batch_size: Count = 256
    clip_norm: Positive | None = None
    # Stop after this many epochs without a new best.
    patience: Count | None = None
    # auto is fp32 on a CPU; on a GPU it is bf16, or fp16 where there is no bf16.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # Train through torch.compile.
    compile: bool = False
    # Replays the step as a CUDA graph. auto leaves out the user's own code, and true does not.
    graph: Literal["auto"] | bool = "auto"
    # On a GPU, takes only kernels that give the same bits each time.
    deterministic: bool = True
    # The only weights that train.
    trainable: Patterns = []
    # Weights that stay as they are.
    freeze: Patterns = []
    # Weights that reload= leaves at their fresh values, although they fit.
    reinit: Patterns = []
    # Batches for each update of the weights.
    accumulate: Count = 1
    # The decay of a moving average of the weights, which is then what is evaluated and saved.
    ema: float | None = Field(default=None, gt=0, lt=1)
    # Updates between two records of step_loss and step_grad_norm.
    log_every: Count | None = None
    # Trains on the validation split too. Nothing validates then, and the last epoch is the best.
    all_data: bool = Field(default=False, exclude_if=lambda is_on: not is_on)

    @model_validator(mode="before")
    @classmethod
    def _ten_reports_by_default(cls, given: Any) -> Any:
        """Settled here and so saved, because a run that is extended keeps its pace."""
        if isinstance(given, dict) and given.get("eval_every") is None:
            steps = given.get("steps")
            if type(steps) is int and steps > 0:
                return given | {"eval_every": -(-steps // 10)}
        return given

    @model_validator(mode="after")
    def _reports_by_steps_need_steps(self) -> Self:
        if self.eval_every and not self.steps:
            raise ValueError(
                "eval_every needs a length in steps. Add train.steps=N, or set "
                "train.eval_every=null to report after each epoch."
            )
        return self

    @property
    def reports(self) -> int:
        return -(-self.steps // self.eval_every) if self.steps and self.eval_every else self.epochs

    @property
    def extensions(self) -> list[str]:
        """The keys in use that only some engines honour."""
        keys = self.model_dump(include=_EXTENSIONS, exclude_defaults=True)
        return [f"train.{key}" for key in keys]


@dataclass(frozen=True)
class Setup:
    """Everything that an engine trains with."""

    model: nn.Module
    dataset: Dataset
    task: Task
    optim: OptimConfig
    schedule: Schedule
    train: TrainConfig
    seed: int
    device: torch.device
    # The user's own code that a step runs, by its `_target_`.
    own_code: tuple[str, ...] = ()


class Past(NamedTuple):
    """What a run's reports so far mean for the next one."""

    # The updates that are done. Without it, every report had its full length.
    steps: int | None = None
    series: Series = NO_SERIES


NO_PAST = Past()


class Position(NamedTuple):
    """In an epoch, in steps."""

    done: int
    total: int


@dataclass(frozen=True)
class MidEpoch:
    """Where an epoch stands."""

    steps: int
    # What `train.log_every` has recorded in this epoch.
    logged: list[Metrics]
    # For each worker: its meter's totals as `tally`, its state as `carried`, and its `generators`.
    workers: list[dict[str, Any]]


@dataclass(frozen=True)
class State:
    """With all of it, training goes on exactly."""

    # The plain model's state dict.
    weights: Tensors
    training: Tensors | None = None
    mid_epoch: MidEpoch | None = None


class Engine(ABC):
    # In evaluation mode, it is what the state's weights describe.
    model: nn.Module

    @abstractmethod
    def train_epoch(
        self, epoch: int, past: Past = NO_PAST
    ) -> Generator[Position | Waiting, None, Metrics]:
        """Trains epoch 1, 2, ... and returns the `train_*` metrics and `lr`.

        Under `train.steps`, an epoch is the steps up to the next report. It may end early once
        the loss is not finite.
        """

    @abstractmethod
    def evaluate(self, split: Split) -> Generator[Waiting, None, Metrics]:
        """Returns the task's metrics, without a prefix."""

    @abstractmethod
    def state_dict(self) -> State:
        """Between epochs its tensors are the live ones. An `EXTENDED` engine also has one at
        each `Position` after an epoch's first."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    @abstractmethod
    def artifacts(self) -> dict[str, bytes]:
        """The task's files that show what the model does."""

    def take_step_metrics(self) -> list[Metrics]:
        """What `train.log_every` has recorded since the last call, each with `step` and `time`."""
        return []

    def take_notices(self) -> list[str]:
        """What the user has yet to hear."""
        return []

    def close(self) -> None:  # noqa: B027
        """Releases what the engine holds on a GPU and outside this process."""


class EngineConfig(Config):
    # It honours `TrainConfig.extensions`, `optim.groups`, `_target_` in every section,
    # `schedule=plateau`, `checkpoint.every_minutes` and `resources.workers`.
    EXTENDED: ClassVar[bool] = False

    name: str

    @abstractmethod
    def build(self, setup: Setup) -> Engine: ...

    def actors(self) -> list[float]:
        """The CPUs of each Ray actor that the engine starts. They are reserved with the trial."""
        return []

    def check(self, network: Network, dataset: Dataset, task: Task) -> None:
        """Refuses, before anything starts, what the engine cannot train."""


ENGINES: ConfigRegistry[EngineConfig] = ConfigRegistry("engine", "name", __package__)
AnyEngine = Annotated[SerializeAsAny[EngineConfig], PlainValidator(ENGINES.validate)]
