"""Token sequences of any length, stored end to end and padded a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.cuda import upload
from orchestrator.data.dataset import Batch, Split
from orchestrator.data.hashing import hash_passages, hash_sequences
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.data.splitting import Indices
from orchestrator.pretrained.files import Files
from orchestrator.pretrained.loading import load_tokenizer

_WIDTH_STEP, _MOST_BUCKETS, _TOLERATED_PADDING = 8, 4, 1.15


@dataclass(frozen=True)
class Sequences:
    # Sequence i lies between ends[i] and ends[i + 1].
    ends: Indices
    # A value for each token: `input_ids`, and any others.
    columns: dict[str, NDArray[np.int32]]

    @classmethod
    def of(cls, chunks: Iterable[Mapping[str, Any]]) -> Self:
        """Each chunk has a list of sequences for each column."""
        lengths, parts = [0], dict[str, list[NDArray[np.int32]]]()
        for chunk in chunks:
            lengths += map(len, chunk["input_ids"])
            for name, sequences in chunk.items():
                flat = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
                parts.setdefault(name, []).append(flat)
        return cls(np.cumsum(lengths), {name: np.concatenate(p) for name, p in parts.items()})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], prefix: str) -> Self:
        own = {n.removeprefix(f"{prefix}-"): a for n, a in arrays.items() if f"{prefix}-" in n}
        return cls(own.pop("ends"), own)

    def to_arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {"ends": self.ends, **self.columns}
        return {f"{prefix}-{name}": array for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(self.ends) - 1

    def lengths(self, rows: Indices) -> Indices:
        return self.ends[rows + 1] - self.ends[rows]

    def padded(
        self, rows: Indices, pad_id: int, device: torch.device, buckets: Sequence[int] = ()
    ) -> dict[str, Tensor]:
        """The columns and `attention_mask`, as wide as the first bucket that fits these rows."""
        lengths = self.lengths(rows)
        longest = lengths.max()
        steps = np.arange(next((width for width in buckets if width >= longest), longest))
        mask = steps < lengths[:, None]
        places = np.where(mask, self.ends[rows, None] + steps, 0)
        arrays = {
            name: np.where(mask, column[places], pad_id if name == "input_ids" else 0)
            for name, column in self.columns.items()
        }
        return {
            name: upload(torch.from_numpy(array).long(), device)
            for name, array in (arrays | {"attention_mask": mask}).items()
        }


def length_buckets(lengths: Indices, together: int) -> list[int]:
    """A few widths that pad little, for batches of so many sequences that are drawn at random."""
    widths = np.minimum(-(-lengths // _WIDTH_STEP) * _WIDTH_STEP, lengths.max())
    widths, counts = np.unique(widths, return_counts=True)
    # How often a batch fits in each width.
    fitting = (counts.cumsum() / len(lengths)) ** together

    def mean_width(chosen: list[int]) -> float:
        return float(widths[chosen] @ np.diff(fitting[chosen], prepend=0))

    chosen, least = [len(widths) - 1], mean_width(list(range(len(widths))))
    while len(chosen) < _MOST_BUCKETS and mean_width(chosen) > least * _TOLERATED_PADDING:
        chosen = min((sorted({*chosen, n}) for n in range(len(widths))), key=mean_width)
    return [int(width) for width in widths[chosen]]


@dataclass(frozen=True)
class SequenceSplit(Split):
    sequences: Sequences
    rows: Indices
    # Those of the tokenizer.
    files: Files
    # Makes a batch of some of the rows, given the buckets.
    collate: Callable[[Indices, torch.device, Sequence[int]], Batch]
    # Takes its place in training, for a model that keeps packed sequences apart.
    pack: Callable[[Indices, torch.device, Sequence[int]], Batch] | None = None
    scores_tokens: bool = False

    def example(self) -> list[tuple[str, bool]]:
        """The first as the model sees it: its stretches of text, and whether each is scored."""
        own = slice(*self.sequences.ends[[self.rows[0], self.rows[0] + 1]])
        columns = {name: column[own].tolist() for name, column in self.sequences.columns.items()}
        ids, decode = columns["input_ids"], load_tokenizer(self.files).decode
        scored = [False, *columns.get("scored", [self.scores_tokens] * len(ids))[1:]]
        parts, shown, stop = [], 0, 0
        for counts, run in itertools.groupby(scored):
            stop += len(list(run))
            text = decode(ids[:stop])  # A token alone may lose the space before it.
            parts.append((text[shown:], bool(counts)))
            shown = len(text)
        return parts

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        ids, ends = self.sequences.columns["input_ids"], self.sequences.ends
        if not self.is_running_text:
            return hash_sequences(ids, ends)[self.rows]
        # A window's first token is a start token, or the last of the window before.
        ids, bounds = np.asarray(ids), zip(ends[self.rows], ends[self.rows + 1], strict=True)
        return hash_passages(np.concatenate([ids[start + 1 : end] for start, end in bounds]))

    @property
    def is_running_text(self) -> bool:
        return self.scores_tokens and "scored" not in self.sequences.columns

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        split = replace(self, collate=self.pack) if self.pack and shard.packed else self
        return split._batches(self.rows[order.numpy()], batch_size, device, shard, batch_size)

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        """By length, which leaves little padding."""
        order = np.argsort(-self.sequences.lengths(self.rows), kind="stable")
        return self._batches(self.rows[order], batch_size, device, shard, 1)

    def _batches(
        self, order: Indices, batch_size: int, device: torch.device, shard: Shard, together: int
    ) -> Iterator[Batch]:
        buckets = length_buckets(self.sequences.lengths(order), together) if shard.bucketed else []
        start = 0
        for number, size in enumerate(self.sizes(batch_size)):
            if number >= shard.skipped and shard.count(size):
                yield self.collate(order[shard.rows(size, start)], device, buckets)
            start += size
