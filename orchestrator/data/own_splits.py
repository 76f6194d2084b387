"""Batches from the user's Dataset. The global generators are seeded anew for each one."""

import itertools
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from orchestrator.data.dataset import Batch, Split
from orchestrator.data.portions import WHOLE, Portion
from orchestrator.data.splitting import Indices
from orchestrator.errors import BadInput
from orchestrator.seeds import derive_seed
from orchestrator.usercode.randomness import seeded

# A batch of each input, and then of the targets.
Columns: TypeAlias = list[Tensor]
_EVAL_SEED = 0
_PROBED_EXAMPLES = 16


def collated(examples: list[Any]) -> Columns:
    """An example is (input, target), ((input, input, ...), target), or an input alone."""
    first = examples[0]
    if not isinstance(first, tuple | list) or len(first) == 1:
        alone = [e[0] for e in examples] if isinstance(first, tuple | list) else examples
        return [_column(alone), torch.zeros(len(examples))]
    if len(first) != 2:
        raise BadInput(
            f"data: an example has {len(first)} parts. Give (input, target), or "
            "((input, input, ...), target) for a network with several inputs."
        )
    inputs, targets = zip(*examples, strict=True)
    several = isinstance(first[0], tuple | list) and not np.isscalar(first[0][0])
    return [*map(_column, zip(*inputs, strict=True) if several else [inputs]), _column(targets)]


def _column(values: Iterable[Any]) -> Tensor:
    listed = [np.asarray(value) if isinstance(value, list | tuple) else value for value in values]
    try:
        column = default_collate(listed)
    except TypeError:
        column = None
    except RuntimeError as error:
        raise BadInput(f"data: its examples must all have one shape ({error}).") from None
    if not isinstance(column, Tensor):
        raise BadInput(
            f"data: an example holds a {type(listed[0]).__name__}. Give (input, target) as "
            "tensors, arrays or numbers; a class label is its number, from 0."
        )
    return column.float() if column.is_floating_point() else column.long()


def _loaded(batches: Any, workers: int, device: torch.device) -> Iterator[Columns]:
    # A forked worker inherits the run's copy of the user's modules.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loader = DataLoader(
            batches,
            batch_size=None,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
            # Or else it would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )
        return iter(loader)


class OwnSplit(Split):
    def __init__(self, source: Any, workers: int) -> None:
        self.source, self._workers = source, workers
        self._numbers: Tensor | None = None

    @abstractmethod
    def first(self, count: int) -> list[Any]:
        """The same examples each time."""

    @abstractmethod
    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, portion: Portion
    ) -> Iterator[Columns]: ...

    def renumber(self, numbers: Indices) -> None:
        """Class n is to be called numbers[n]."""
        if (numbers != np.arange(len(numbers))).any():
            self._numbers = torch.from_numpy(numbers)

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, portion: Portion = WHOLE
    ) -> Iterator[Batch]:
        return self._batches(self._columns(batch_size, seed, True, device, portion), device)

    def eval_batches(
        self, batch_size: int, device: torch.device, portion: Portion = WHOLE
    ) -> Iterator[Batch]:
        return self._batches(self._columns(batch_size, _EVAL_SEED, False, device, portion), device)

    def _batches(self, batches: Iterator[Columns], device: torch.device) -> Iterator[Batch]:
        for *inputs, targets in batches:
            targets = targets if self._numbers is None else self._numbers[targets]
            *moved, targets = (part.to(device, non_blocking=True) for part in (*inputs, targets))
            yield Batch(moved[0] if len(moved) == 1 else moved, targets)


class IndexedSplit(OwnSplit):
    """Its batches do not depend on the number of workers."""

    def __init__(self, source: Any, workers: int, indices: Indices) -> None:
        super().__init__(source, workers)
        self._indices = torch.from_numpy(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def first(self, count: int) -> list[Any]:
        with seeded(_EVAL_SEED):
            return [self.source[index] for index in self._indices[:count].tolist()]

    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, portion: Portion
    ) -> Iterator[Columns]:
        order = self._indices
        if shuffled:
            order = order[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]
        sizes = self.sizes(batch_size)
        starts = itertools.accumulate(sizes, initial=0)
        # Each worker that trains draws its own augmentations.
        stream = (portion.rank,) if portion.rank else ()
        batches = [
            (portion.rows(size, start), derive_seed(seed, number, *stream))
            for number, (size, start) in enumerate(zip(sizes, starts, strict=False))
            if number >= portion.skipped and portion.count(size)
        ]
        return _loaded(_IndexedBatches(self.source, order, batches), self._workers, device)


class _IndexedBatches:
    def __init__(self, source: Any, order: Tensor, batches: list[tuple[slice, int]]) -> None:
        """Each batch is a part of `order`, and a seed."""
        self._source, self._order, self._batches = source, order, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> Columns:
        rows, seed = self._batches[number]
        indices = self._order[rows].tolist()
        with seeded(seed):
            if at_once := getattr(self._source, "__getitems__", None):
                return collated(at_once(indices))
            return collated([self._source[index] for index in indices])


class StreamSplit(OwnSplit):
    """The order is the stream's own. One without `__len__` is counted by reading it once."""

    def __init__(self, source: Any, workers: int, limit: int | None) -> None:
        super().__init__(source, workers)
        with seeded(_EVAL_SEED):
            sized = isinstance(source, Sized)
            length = len(source) if sized else sum(1 for _ in itertools.islice(source, limit))
        self._length = min(length, limit or length)

    def __len__(self) -> int:
        return self._length

    def first(self, count: int) -> list[Any]:
        with seeded(_EVAL_SEED):
            return list(itertools.islice(self.source, count))

    @cached_property
    def _readers(self) -> int:
        """A stream that does not share itself out would be read once by each worker."""
        if self._workers < 2:
            return self._workers
        probe = _StreamChunks(self.source, _PROBED_EXAMPLES, _EVAL_SEED)
        heads = list(itertools.islice(_loaded(probe, 2, torch.device("cpu")), 2))
        # The targets alone, since inputs may be augmented from a generator that is not seeded.
        labelled = len(heads[0][-1].unique()) > 1
        pairs = list(zip(*heads, strict=True))[-1 if labelled else 0 :] if len(heads) == 2 else []
        return 1 if all(itertools.starmap(torch.equal, pairs)) else self._workers

    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, portion: Portion
    ) -> Iterator[Columns]:
        """Each worker ends on a short chunk, so the chunks are cut again."""
        chunks = _loaded(_StreamChunks(self.source, batch_size, seed), self._readers, device)
        held: Columns = []
        for number, size in enumerate(self.sizes(batch_size)):
            while not held or len(held[0]) < size:
                if (chunk := next(chunks, None)) is None:
                    raise BadInput(
                        f"data: the stream ended before the {len(self):,} examples that it had "
                        "at first. It must start anew at each iter(); data.limit=N reads fewer."
                    )
                rest = held and len(held[0])
                held = (
                    [torch.cat(pair) for pair in zip(held, chunk, strict=True)] if rest else chunk
                )
            if number >= portion.skipped and portion.count(size):
                yield [column[portion.rows(size)] for column in held]
            held = [column[size:] for column in held]


class _StreamChunks(IterableDataset[Columns]):
    def __init__(self, source: Any, size: int, seed: int) -> None:
        self._source, self._size, self._seed = source, size, seed

    def __iter__(self) -> Iterator[Columns]:
        worker = getattr(get_worker_info(), "id", 0)
        examples = itertools.chain.from_iterable([self._source])
        for number in itertools.count():
            # Workers begin alike, so that they agree on a shuffle which they then share out.
            with seeded(derive_seed(self._seed, number, worker if number else 0)):
                chunk = list(itertools.islice(examples, self._size))
            if not chunk:
                return
            yield collated(chunk)
