"""Datasets that are a few arrays: splitting, standardising and batching them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from orchestrator.cuda import is_cuda, memory, upload
from orchestrator.data.augment import Augment
from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import Batch, DataConfig, DataInfo, Dataset, Feed, Split
from orchestrator.data.hashing import hash_rows
from orchestrator.data.preprocessing import LabelScale, Standardise
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.data.splitting import Indices, by_class, by_group, by_time, limited
from orchestrator.errors import BadInput

# Small batches are prepared several at a time, up to this many values.
_BLOCK_VALUES = 1 << 19
# Splits of one array share its copy on a GPU, for as long as one of them lives.
_copies: WeakValueDictionary[tuple[int, torch.device], Tensor] = WeakValueDictionary()
# For each split, the arrays that it draws on and its rows in them.
Parts = dict[str, tuple[str, Indices]]


@dataclass
class ArraySplit(Split):
    """The rows `indices` of arrays that other splits share. Images are N,H,W,C."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    indices: Indices
    standardise: Standardise = field(default_factory=Standardise)
    augment: Augment = field(default_factory=Augment)
    # With one, a batch's targets are the list that `LabelScale.targets` gives.
    label: LabelScale | None = None
    # Turns a batch of rows that are stored compactly into the network's input.
    expand: Callable[[Tensor], Tensor] | None = None
    _on_devices: dict[torch.device, "_Source"] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return hash_rows(self.inputs, self.indices)

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        return map(Feed.batch, self.train_feeds(batch_size, seed, device, shard))

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        return map(Feed.batch, self.eval_feeds(batch_size, device, shard))

    def train_feeds(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Feed]:
        generator = torch.Generator().manual_seed(seed)
        order = torch.from_numpy(self.indices)[torch.randperm(len(self), generator=generator)]
        draws = self.augment.draw(order, generator, shard.epoch) if self.augment.active else None
        return self._feeds(order, self.sizes(batch_size), draws, device, shard)

    def eval_feeds(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Feed]:
        order = torch.from_numpy(self.indices)
        return self._feeds(order, self.sizes(batch_size), None, device, shard)

    def joined(self, other: Split) -> Split:
        if isinstance(other, ArraySplit) and other.inputs is self.inputs:
            return replace(self, indices=np.concatenate([self.indices, other.indices]))
        return super().joined(other)

    def _feeds(
        self,
        order: Tensor,
        sizes: list[int],
        draws: Tensor | None,
        device: torch.device,
        shard: Shard,
    ) -> Iterator[Feed]:
        if shard.workers > 1:
            own, sizes = _own_rows(sizes, shard)
            order, draws = order[own], None if draws is None else draws[own]
        if device not in self._on_devices:
            self._on_devices[device] = _Source(self, device)
        source, labels = self._on_devices[device], torch.from_numpy(self.targets)[order]
        targets = [
            upload(t, device) for t in (self.label.targets(labels) if self.label else [labels])
        ]
        choice = [upload(t, source.inputs.device) for t in (order, draws) if t is not None]
        feeds = source.by_batch if is_cuda(device) else source.by_block
        return feeds(choice, targets, sizes, shard.skipped)


class _Source:
    """Makes a split's batches on one device. A `choice` is rows, with their draws if any."""

    def __init__(self, split: ArraySplit, device: torch.device) -> None:
        # The array is held too, since its address names its copy.
        self._array, self.inputs, self._device = split.inputs, _near(split.inputs, device), device
        self._augment, self._expand, self._scaled = split.augment, split.expand, bool(split.label)
        self._mean_colour = torch.tensor(split.standardise.mean).to(self.inputs)
        self._standardised = split.standardise.transform(device)

    def by_batch(
        self, choice: list[Tensor], targets: list[Tensor], sizes: list[int], skipped: int
    ) -> Iterator[Feed]:
        """Leaves all the work that the card can do to the step."""
        parts = (zip(*(t.split(sizes) for t in some), strict=True) for some in (choice, targets))
        for size, chosen, own in islice(zip(sizes, *parts, strict=True), skipped, None):
            if size and self.inputs.is_cpu:
                yield Feed(self._of_raw, (upload(self._raw(*chosen), self._device), own), size)
            elif size:
                yield Feed(self._of_choice, (chosen, own), size)

    def by_block(
        self, choice: list[Tensor], targets: list[Tensor], sizes: list[int], skipped: int
    ) -> Iterator[Feed]:
        per_block = max(_BLOCK_VALUES // (max(sizes[0], 1) * self.inputs[0].numel()), 1)
        stop = 0
        for first in range(0, len(sizes), per_block):
            block = sizes[first : first + per_block]
            rows = slice(stop, stop := stop + sum(block))
            # A resume cuts the same blocks, since rounding can depend on a batch's address.
            if first + len(block) <= skipped or not sum(block):
                continue
            ready = self._ready(self._raw(*(t[rows] for t in choice)).to(self._device))
            parts = zip(ready.split(block), *(t[rows].split(block) for t in targets), strict=True)
            for number, (x, *own) in enumerate(parts, first):
                if number >= skipped and sizes[number]:
                    yield Feed(self._of_ready, (x, own), sizes[number])

    def _raw(self, rows: Tensor, draws: Tensor | None = None) -> Tensor:
        if draws is None:
            return self.inputs.index_select(0, rows)
        return self._augment.gather(self.inputs, rows, draws, self._mean_colour)

    def _ready(self, raw: Tensor) -> Tensor:
        return self._standardised(raw.permute(0, 3, 1, 2) if raw.dim() == 4 else raw)

    def _of_choice(self, choice: Sequence[Tensor], targets: Sequence[Tensor]) -> Batch:
        return self._of_raw(self._raw(*choice), targets)

    def _of_raw(self, raw: Tensor, targets: Sequence[Tensor]) -> Batch:
        return self._of_ready(self._ready(raw), targets)

    def _of_ready(self, x: Tensor, targets: Sequence[Tensor]) -> Batch:
        inputs = self._expand(x) if self._expand else x
        return Batch(inputs, list(targets) if self._scaled else targets[0])


def _near(array: NDArray[Any], device: torch.device) -> Tensor:
    """On the GPU if it fits there easily."""
    inputs, key = torch.from_numpy(array), (id(array), device)
    if (copy := _copies.get(key)) is not None:
        return copy
    if is_cuda(device) and inputs.nbytes < memory(device).free / 8:
        inputs = _copies[key] = inputs.to(device)
    return inputs


def _own_rows(sizes: list[int], shard: Shard) -> tuple[Tensor, list[int]]:
    """A mask over the epoch's examples, and how many of each batch it keeps."""
    own, start = np.zeros(sum(sizes), bool), 0
    for size in sizes:
        own[shard.rows(size, start)] = True
        start += size
    return torch.from_numpy(own), [shard.count(size) for size in sizes]


class InMemoryData(DataConfig):
    PREPROCESSING = Standardise
    HAS_FOLDS = True
    WHITE: ClassVar[float] = 255.0

    standardise: bool = True
    augment: Augment = Field(default_factory=Augment)

    @abstractmethod
    def decode(self, fitted: DataInfo | None) -> Decoded:
        """`train_x` and `train_y`, the same for `val` and `test` if any, and the note `classes`.

        For regression the labels are N,K floats, and the note `measured` names them.
        """

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        decoded = self.decode(fitted)
        arrays, classes = dict(decoded.arrays), decoded.notes["classes"]
        example = arrays["train_x"].shape[1:]
        self.augment.check(example)
        parts = split_rows(self, arrays, stratify=classes is not None)
        input_shape = [example[2], *example[:2]] if len(example) == 3 else list(example)

        if fitted and fitted.input_shape == input_shape:
            standardise = fitted.preprocessing
        elif self.standardise:
            standardise = Standardise.fit(arrays["train_x"], parts["train"][1], self.WHITE)
        else:
            standardise = Standardise(white=self.WHITE)
        if not isinstance(standardise, Standardise):
            return self.load()
        label = None
        if name := decoded.notes.get("measured"):
            label = LabelScale.fit(arrays["train_y"][parts["train"][1]], standardise.label, name)
        levels = decoded.notes.get("levels", standardise.levels)
        standardise = standardise.model_copy(update={"label": label, "levels": levels})
        if fitted and (renumbered := match_classes(classes, fitted.classes)) is not None:
            classes = fitted.classes
            arrays |= {name: renumbered[y] for name, y in arrays.items() if name.endswith("_y")}

        if self.folds:
            decoded = replace(
                decoded, fingerprint=f"{decoded.fingerprint}-{self.fold}/{self.folds}"
            )
        info = DataInfo(input_shape=input_shape, classes=classes, preprocessing=standardise)
        dataset = dataset_of(info, replace(decoded, arrays=arrays), parts, standardise=standardise)
        return replace(dataset, train=replace(dataset.train, augment=self.augment))  # type: ignore[type-var]


def dataset_of(info: DataInfo, decoded: Decoded, parts: Parts, **how: Any) -> Dataset:
    """`how` has further fields of the splits."""
    arrays, label = decoded.arrays, info.preprocessing.label
    splits = {
        name: ArraySplit(arrays[f"{source}_x"], arrays[f"{source}_y"], rows, label=label, **how)
        for name, (source, rows) in parts.items()
    }
    train, val, test = splits["train"], splits["val"], splits.get("test")
    return Dataset(info, train, val, test, decoded.fingerprint, decoded.columns, decoded.doubts)


def split_rows(config: DataConfig, arrays: dict[str, NDArray[Any]], stratify: bool) -> Parts:
    """The array `times` or `groups`, if there is one, decides which training rows validate."""
    strata = {
        name[:-2]: y if stratify else np.zeros(len(y))
        for name, y in arrays.items()
        if name.endswith("_y")
    }
    parts = {name: (name, np.arange(len(labels))) for name, labels in strata.items()}
    if "val" not in parts:
        if "times" in arrays:
            train, val = by_time(config, arrays["times"])
        elif "groups" in arrays:
            train, val = by_group(config, strata["train"], arrays["groups"])
        else:
            train, val = by_class(config, strata["train"])
        parts.update(train=("train", train), val=("train", val))
    elif config.folds:
        raise BadInput(
            f"data.folds: {config.path} has a validation split of its own, which folds "
            "(sweep.folds) would replace. Give only its training part as data.path."
        )
    return {
        name: (source, limited(rows, strata[source], config.limit, config.split_seed))
        for name, (source, rows) in parts.items()
    }


def match_classes(found: list[str] | None, known: list[str] | None) -> Indices | None:
    """The model's number for each class of the data.

    Classes match by name. Numerals are positions only if the model's own classes are words.
    """
    if found is None or known is None:
        return None
    positions = [str(position) for position in range(len(known))]
    numerals = all(name.removeprefix("-").isdigit() for name in known)
    for names in [known] if numerals else [known, positions]:
        number = {name: position for position, name in enumerate(names)}
        if all(name in number for name in found):
            return np.array([number[name] for name in found])
    return None
