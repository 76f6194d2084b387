"""What every dataset gives the rest of the project."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, PlainValidator, SerializeAsAny

from orchestrator.data.preprocessing import AnyPreprocessing, Standardise
from orchestrator.nets.shapes import Shape, shape_from_json
from orchestrator.schema import Config, Count, Kinds, Text


class Batch(NamedTuple):
    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.targets[0] if isinstance(self.targets, list) else self.targets)


class Split(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abstractmethod
    def steps(self, batch_size: int) -> int:
        """How many batches `train_batches` yields."""

    @abstractmethod
    def train_batches(self, batch_size: int, seed: int, device: torch.device) -> Iterator[Batch]:
        """One epoch, shuffled and augmented by `seed` alone, so that a resume needs no state."""

    @abstractmethod
    def eval_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        """Every example once, in a fixed order."""


class DataInfo(Config):
    """What a model must remember about its data. Every checkpoint holds it."""

    input_shape: list[Any]
    classes: list[str] | None = None
    preprocessing: AnyPreprocessing = Field(default_factory=Standardise)

    @property
    def shape(self) -> Shape:
        return shape_from_json(self.input_shape)


@dataclass(frozen=True)
class Dataset:
    info: DataInfo
    train: Split
    val: Split
    test: Split | None
    # Changes whenever the content does, wherever the files lie.
    fingerprint: str


class DataConfig(Config):
    name: str
    path: Text | None = None
    download: bool = True
    limit: Count | None = None
    val_fraction: float = Field(default=0.1, gt=0, lt=1)
    split_seed: int = 0

    @abstractmethod
    def load(self, fitted: DataInfo | None = None) -> Dataset:
        """`fitted` comes from a checkpoint: its preprocessing and class order hold if they fit."""


DATASETS: Kinds[DataConfig] = Kinds("dataset", "name", __package__)
AnyData = Annotated[SerializeAsAny[DataConfig], PlainValidator(DATASETS.validate)]
