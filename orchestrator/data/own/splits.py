"""Batches from the user's Dataset. The global generators are seeded anew for each one."""

import hashlib
import itertools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from orchestrator.data.dataset import Batch, Split
from orchestrator.data.own.examples import Collator, Columns
from orchestrator.data.own.labels import Labels
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.data.splitting import Indices
from orchestrator.errors import BadInput
from orchestrator.seeds import derive_seed
from orchestrator.usercode.randomness import seeded

_EVAL_SEED = 0
_PROBED_EXAMPLES = 16
# A larger split would take too long to read before training.
_MOST_HASHED, _MOST_VALUES_HASHED = 10_000, 1 << 23
_HASHED_AT_ONCE = 256
_STACKING = Collator()


def _loaded(batches: Any, workers: int, device: torch.device) -> Iterator[Any]:
    # A forked worker inherits the run's copy of the user's modules.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loader = DataLoader(
            batches,
            batch_size=None,
            collate_fn=lambda batch: batch,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
            # Or else it would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )
        return iter(loader)


class OwnSplit(Split):
    def __init__(self, source: Any, workers: int, collator: Collator) -> None:
        self.source, self._workers, self.collator = source, workers, collator
        self.labels = Labels()

    @abstractmethod
    def _examples(self) -> Iterator[Any]:
        """In the same order each time."""

    def first(self, count: int, seed: int = _EVAL_SEED) -> list[Any]:
        with seeded(seed):
            return list(itertools.islice(self._examples(), count))

    @cached_property
    def hashes(self) -> NDArray[np.uint64] | None:
        """With the targets, since one input may be a graph or an id. Random examples have none."""
        if len(self) > _MOST_HASHED:
            return None
        with seeded(_EVAL_SEED):
            (first,) = self.first(1)
            once, again = (self.collator(self.first(4, seed)) for seed in (0, 1))
            values = len(self) * sum(column.numel() for column in once) // len(once[-1])
            if values > _MOST_VALUES_HASHED or not all(map(torch.equal, once, again)):
                return None
            # Padding would depend on the neighbours.
            size = 1 if self.collator.varies(first) else _HASHED_AT_ONCE
            examples, digests = itertools.islice(self._examples(), len(self)), list[bytes]()
            while chunk := list(itertools.islice(examples, size)):
                columns = [column.detach().cpu().numpy() for column in self.collator(chunk)]
                # A collate function's input need not have a row for each example.
                parts = zip(*columns, strict=True) if len(chunk) > 1 else [columns]
                rows = (b"".join(part.tobytes() for part in row) for row in parts)
                digests += (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
        return np.frombuffer(b"".join(digests), "<u8")

    @abstractmethod
    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, shard: Shard
    ) -> Iterator[Columns]: ...

    def head(self, count: int = _PROBED_EXAMPLES) -> Columns:
        """The first examples as a batch, with their labels as given."""
        with seeded(_EVAL_SEED):
            return self.collator(self.first(count))

    @cached_property
    def padding(self) -> float | None:
        """What the collate function fills a short target up with, if it does."""
        if self.collator.function is None:
            return None
        with seeded(_EVAL_SEED):
            examples = self.first(4 * _PROBED_EXAMPLES)
            for example, padded in zip(examples, self.collator(examples)[-1], strict=True):
                alone = self.collator([example])[-1][0]
                if alone.shape != padded.shape:
                    on_the_right = torch.equal(padded[tuple(map(slice, alone.shape))], alone)
                    return float(padded.flatten()[-1 if on_the_right else 0])
        return None

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        return self._batches(self._columns(batch_size, seed, True, device, shard), device)

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        return self._batches(self._columns(batch_size, _EVAL_SEED, False, device, shard), device)

    def _batches(self, batches: Iterator[Columns], device: torch.device) -> Iterator[Batch]:
        for *inputs, targets in batches:
            targets = self.labels(targets)
            *moved, targets = (part.to(device, non_blocking=True) for part in (*inputs, targets))
            yield Batch(moved[0] if len(moved) == 1 else moved, targets)


class IndexedSplit(OwnSplit):
    """Its batches do not depend on the number of workers."""

    def __init__(
        self, source: Any, workers: int, indices: Indices, collator: Collator = _STACKING
    ) -> None:
        super().__init__(source, workers, collator)
        self._indices = torch.from_numpy(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def _examples(self) -> Iterator[Any]:
        return (self.source[int(index)] for index in self._indices.numpy())

    def repeats(self, other: Split) -> bool:
        """As when a Dataset ignores the argument that should choose its split, or when each split
        comes from a `random_split` of its own."""
        if not isinstance(other, IndexedSplit):
            return False
        (mine, indices), (theirs, others) = self._whole(), other._whole()
        shared = indices[torch.isin(indices, others)][:_PROBED_EXAMPLES].tolist()
        if not shared or len(mine) != len(theirs):
            return False

        def read(source: Any, collator: Collator, seed: int) -> Columns:
            with seeded(seed):
                return collator([source[index] for index in shared])

        # With two seeds, since examples that are drawn afresh each time are no repeats.
        return all(map(torch.equal, read(mine, self.collator, 0), read(theirs, other.collator, 1)))

    def _whole(self) -> tuple[Any, Tensor]:
        """The Dataset behind any Subsets, and this split's indices in it."""
        source, indices = self.source, self._indices
        while type(source) is Subset and isinstance(source.dataset, Sized):
            if (chosen := np.asarray(source.indices)).dtype.kind not in "iu":
                break
            source, indices = source.dataset, torch.tensor(chosen.astype(np.int64))[indices]
        return source, indices

    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, shard: Shard
    ) -> Iterator[Columns]:
        order = self._indices
        if shuffled:
            order = order[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]
        sizes = self.sizes(batch_size)
        starts = itertools.accumulate(sizes, initial=0)
        # Each worker that trains draws its own augmentations.
        stream = (shard.rank,) if shard.rank else ()
        batches = [
            (shard.rows(size, start), derive_seed(seed, number, *stream))
            for number, (size, start) in enumerate(zip(sizes, starts, strict=False))
            if number >= shard.skipped and shard.count(size)
        ]
        return _loaded(_IndexedBatches(self, order, batches), self._workers, device)


class _IndexedBatches:
    def __init__(self, split: OwnSplit, order: Tensor, batches: list[tuple[slice, int]]) -> None:
        """Each batch is a part of `order`, and a seed."""
        self._source, self._collator = split.source, split.collator
        self._order, self._batches = order, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> Columns:
        rows, seed = self._batches[number]
        indices = self._order[rows].tolist()
        with seeded(seed):
            if at_once := getattr(self._source, "__getitems__", None):
                return self._collator(at_once(indices))
            return self._collator([self._source[index] for index in indices])


class StreamSplit(OwnSplit):
    """The order is the stream's own. One without `__len__` is counted by reading it once."""

    def __init__(
        self, source: Any, workers: int, limit: int | None, collator: Collator = _STACKING
    ) -> None:
        super().__init__(source, workers, collator)
        with seeded(_EVAL_SEED):
            sized = isinstance(source, Sized)
            length = len(source) if sized else sum(1 for _ in itertools.islice(source, limit))
        self._length = min(length, limit or length)

    def __len__(self) -> int:
        return self._length

    def _examples(self) -> Iterator[Any]:
        yield from self.source

    @cached_property
    def _readers(self) -> int:
        """A stream that does not share itself out would be read once by each worker."""
        if self._workers < 2:
            return self._workers
        probe = _StreamChunks(self.source, _PROBED_EXAMPLES, _EVAL_SEED, self.collator)
        heads = list(itertools.islice(_loaded(probe, 2, torch.device("cpu")), 2))
        # The targets alone, since inputs may be augmented from a generator that is not seeded.
        labelled = len(heads[0][-1].unique()) > 1
        pairs = list(zip(*heads, strict=True))[-1 if labelled else 0 :] if len(heads) == 2 else []
        return 1 if all(itertools.starmap(torch.equal, pairs)) else self._workers

    def _columns(
        self, batch_size: int, seed: int, shuffled: bool, device: torch.device, shard: Shard
    ) -> Iterator[Columns]:
        """Each worker ends on a short chunk, so the chunks are cut again."""
        # Batches of unlike shapes could not be cut, so such examples are collated last.
        late = self.collator.varies(self.first(1)[0])
        stream = _StreamChunks(
            self.source, batch_size, seed, _as_one_column if late else self.collator
        )
        chunks, held = _loaded(stream, self._readers, device), list[Any]()
        for number, size in enumerate(self.sizes(batch_size)):
            while not held or len(held[0]) < size:
                if (chunk := next(chunks, None)) is None:
                    raise BadInput(
                        f"data: the stream ended before the {len(self):,} examples that it had "
                        "at first. It must start anew at each iter(); data.limit=N reads fewer."
                    )
                if held and len(held[0]):
                    pairs = zip(held, chunk, strict=True)
                    chunk = [a + b if late else torch.cat([a, b]) for a, b in pairs]
                held = chunk
            if number >= shard.skipped and shard.count(size):
                own = [column[shard.rows(size)] for column in held]
                if late:
                    with seeded(derive_seed(seed, "collate", number, shard.rank)):
                        own = self.collator(own[0])
                yield own
            held = [column[size:] for column in held]


def _as_one_column(examples: list[Any]) -> list[Any]:
    return [examples]


class _StreamChunks(IterableDataset[Columns]):
    def __init__(
        self, source: Any, size: int, seed: int, collate: Callable[[list[Any]], Columns]
    ) -> None:
        self._source, self._size, self._seed, self._collate = source, size, seed, collate

    def __iter__(self) -> Iterator[Columns]:
        worker = getattr(get_worker_info(), "id", 0)
        examples = itertools.chain.from_iterable([self._source])
        for number in itertools.count():
            # Workers begin alike, so that they agree on a shuffle which they then share out.
            with seeded(derive_seed(self._seed, number, worker if number else 0)):
                chunk = list(itertools.islice(examples, self._size))
            if not chunk:
                return
            yield self._collate(chunk)
