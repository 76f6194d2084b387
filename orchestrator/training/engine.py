"""An engine trains one epoch at a time, and can save and restore all that it knows."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeAlias

import torch
from pydantic import PlainValidator, SerializeAsAny
from torch import Tensor, nn

from orchestrator.data.dataset import Dataset, Split
from orchestrator.nets.network import Network
from orchestrator.schema import Config, Count, Kinds, Positive
from orchestrator.training.optim import OptimConfig
from orchestrator.training.schedule import Schedule
from orchestrator.training.task import Task

Metrics: TypeAlias = dict[str, float]
Tensors: TypeAlias = dict[str, Tensor]


class TrainConfig(Config):
    epochs: Count
    batch_size: Count
    eval_batch_size: Count = 256
    clip_norm: Positive | None = None
    # Stop after this many epochs without a new best.
    patience: Count | None = None
    # auto is fp32 on a CPU; on a GPU it is bf16, or fp16 where there is no bf16.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"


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


class Step(NamedTuple):
    done: int
    total: int


class Engine(ABC):
    # In evaluation mode, it is what `weights` describes.
    model: nn.Module

    @abstractmethod
    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        """Trains epoch 1, 2, ... and returns the `train_*` metrics and `lr`.

        It may end early once the loss is not finite.
        """

    @abstractmethod
    def evaluate(self, split: Split) -> Metrics:
        """The task's metrics, without a prefix."""

    @abstractmethod
    def weights(self) -> Tensors:
        """The plain model's state dict."""

    @abstractmethod
    def training_state(self) -> Tensors:
        """Whatever else an exact resume needs."""

    @abstractmethod
    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Releases what the engine holds outside this process."""


class EngineConfig(Config):
    name: str

    @abstractmethod
    def build(self, setup: Setup) -> Engine: ...

    def actors(self) -> list[float]:
        """The CPUs of each Ray actor that the engine starts. They are reserved with the trial."""
        return []

    def check(self, network: Network, dataset: Dataset, task: Task) -> None:
        """Refuses, before anything starts, what the engine cannot train."""


ENGINES: Kinds[EngineConfig] = Kinds("engine", "name", __package__)
AnyEngine = Annotated[SerializeAsAny[EngineConfig], PlainValidator(ENGINES.validate)]
