"""What every dataset gives the rest of the project."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, SerializeAsAny, model_validator

from orchestrator.data import PACKAGES
from orchestrator.data.preprocessing import AnyPreprocessing, Preprocessing, Standardise
from orchestrator.data.shards import WHOLE, Shard, batch_sizes
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, shape_from_json
from orchestrator.schema import Config, ConfigRegistry, Count, Natural, Text


class Batch(NamedTuple):
    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.targets[0] if isinstance(self.targets, list) else self.targets)


class Feed(NamedTuple):
    """A batch that is still to be made, so that a CUDA graph can hold the making too."""

    make: Callable[..., Batch]
    # All that differs from one batch to the next.
    arguments: tuple[Any, ...]
    size: int

    @classmethod
    def of(cls, batch: Batch) -> "Feed":
        return cls(Batch, batch, batch.size)

    def batch(self) -> Batch:
        return self.make(*self.arguments)


class Split(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    def sizes(self, batch_size: int) -> list[int]:
        """Those of the whole batches that `train_batches` yields."""
        return batch_sizes(len(self), batch_size)

    def steps(self, batch_size: int) -> int:
        return len(self.sizes(batch_size))

    @abstractmethod
    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        """One epoch, shuffled and augmented by `seed` alone, so that a resume needs no state."""

    @abstractmethod
    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        """Every example once, in a fixed order."""

    def train_feeds(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Feed]:
        return map(Feed.of, self.train_batches(batch_size, seed, device, shard))

    def eval_feeds(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Feed]:
        return map(Feed.of, self.eval_batches(batch_size, device, shard))

    def joined(self, other: "Split") -> "Split":
        """This split's examples and the other's."""
        return _Joined(self, other)

    @property
    def hashes(self) -> NDArray[np.uint64] | None:
        """One for each example, if they can be had cheaply."""
        return None

    @property
    def is_running_text(self) -> bool:
        """Then `hashes` are those of some passages."""
        return False

    def repeats(self, other: "Split") -> bool:
        """Whether it is known to hold examples of the other, though it has no `hashes`."""
        return False


@dataclass(frozen=True)
class _Joined(Split):
    """Each batch comes from one part. In training, those of the second are spread evenly."""

    first: Split
    second: Split

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    @property
    def hashes(self) -> NDArray[np.uint64] | None:
        first, second = self.first.hashes, self.second.hashes
        return None if first is None or second is None else np.concatenate([first, second])

    @property
    def is_running_text(self) -> bool:
        return self.first.is_running_text

    def _turns(self, batch_size: int) -> list[tuple[int, int]]:
        """For each batch, its part and its size."""
        parts = enumerate(part.sizes(batch_size) for part in (self.first, self.second))
        placed = [
            ((number + 0.5) / len(sizes), part, size)
            for part, sizes in parts
            for number, size in enumerate(sizes)
        ]
        return [(part, size) for _, part, size in sorted(placed)]

    def sizes(self, batch_size: int) -> list[int]:
        return [size for _, size in self._turns(batch_size)]

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        turns = self._turns(batch_size)
        done = Counter(part for part, _ in turns[: shard.skipped])
        readers = [
            split.train_batches(batch_size, seed + part, device, replace(shard, skipped=done[part]))
            for part, split in enumerate((self.first, self.second))
        ]
        for part, size in turns[shard.skipped :]:
            if shard.count(size):
                yield next(readers[part])

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        for part in (self.first, self.second):
            yield from part.eval_batches(batch_size, device, shard)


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
    # Of a table: each column's name, kind, example and note.
    columns: Sequence[dict[str, str]] = ()
    # Why its scores may flatter, which only its owner can tell.
    doubts: Sequence[str] = ()
    # Splits that are known to be cut from the training data, with whatever that repeats by nature.
    held_out: Collection[str] = ()


@dataclass(frozen=True)
class Origin:
    """What the checkpoint that a run starts from says about its data."""

    info: DataInfo
    # Its `data` config.
    options: dict[str, Any]
    # Then nothing may be fitted.
    evaluating: bool

    def for_label(self, label: str, before: str) -> "Origin":
        """Another label has neither the classes nor the scale of the one before."""
        if label.casefold().split() == before.casefold().split():
            return self
        if self.evaluating:
            raise BadInput(
                f"data.label: the model predicts '{before}', not '{label}'. If they are the same "
                "thing, rename it in the file. To learn the new label, train with reload=RUN."
            )
        inputs = self.info.preprocessing.model_copy(update={"label": None})
        info = self.info.model_copy(update={"classes": None, "preprocessing": inputs})
        return replace(self, info=info)


class DataConfig(Config):
    # A model without this kind of preprocessing would need one fitted.
    PREPROCESSING: ClassVar[type] = Preprocessing
    # Whether it follows `folds` and `fold`.
    HAS_FOLDS: ClassVar[bool] = False

    name: str
    path: Text | None = None
    download: bool = True
    limit: Count | None = None
    val_fraction: float = Field(default=0.1, gt=0, lt=1)
    split_seed: int = 0
    # Cross-validation: the validation split is this fold, from 0, of so many.
    folds: int | None = Field(default=None, ge=2, exclude_if=lambda count: count is None)
    fold: Natural = Field(default=0, exclude_if=lambda number: not number)
    # Whether scores may come from examples that the weights were trained on.
    allow_overlap: bool = Field(default=False, exclude_if=lambda allowed: not allowed)

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.folds and not self.HAS_FOLDS:
            raise ValueError(
                f"data={self.name} cannot be cut into folds (sweep.folds, data.folds). Tables, "
                "arrays and images can. To average over several runs, use sweep.seeds."
            )
        if self.fold >= (self.folds or 1):
            raise ValueError(f"data.fold counts from 0, so {self.fold} needs a larger data.folds.")
        return self

    @abstractmethod
    def load(self, fitted: DataInfo | None = None) -> Dataset:
        """`fitted` comes from a checkpoint: its preprocessing and class order hold if they fit."""

    def load_for(self, origin: Origin) -> Dataset:
        """The data for `reload=` or `eval`, refusing options that the model cannot follow."""
        if origin.evaluating and not isinstance(origin.info.preprocessing, self.PREPROCESSING):
            raise BadInput(
                f"data: the model was not made for data={self.name}, and eval fits no "
                "preprocessing. Give data of the model's own kind, or for an imported model its "
                "inputs as numbers, with data=arrays."
            )
        return self.load(origin.info)


DATASETS: ConfigRegistry[DataConfig] = ConfigRegistry("dataset", "name", *PACKAGES)
AnyData = Annotated[SerializeAsAny[DataConfig], PlainValidator(DATASETS.validate)]
