"""Click logs decoded to disk, and streamed from there in bounded memory."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.clicks.data.layout import Layout
from orchestrator.clicks.data.parsing import Examples, parse, spans
from orchestrator.clicks.id_index import Ids, Rows
from orchestrator.clicks.layers import SlotInputs
from orchestrator.clicks.sparse_table import Floats
from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import Batch, Split
from orchestrator.data.hashing import hash_rows, hash_sequences, mix
from orchestrator.data.preprocessing import Standardise
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir
from orchestrator.seeds import derive_seed

# An epoch takes blocks of neighbouring examples in a random order, and shuffles a window of them.
_BLOCK, _WINDOW_BLOCKS = 4096, 64
# More lines than these would need memory, and a pass over the disk in every worker.
_MOST_HASHED = 1_000_000


def slot_inputs(
    ids: Ids, sizes: NDArray[np.uint16], floats: Floats, scale: Standardise, device: torch.device
) -> SlotInputs:
    """A missing float becomes the mean."""
    standardised = np.nan_to_num((floats - scale.mean) / scale.std).astype(np.float32)
    return SlotInputs(ids, sizes, torch.from_numpy(standardised).to(device))


class ClickLog:
    """The examples of some files. Only the files' names travel to another process."""

    def __init__(self, files: list[Path], layout: Layout, fingerprint: str | None = None) -> None:
        self._files, self._layout = files, layout
        identity = ("click logs", str(files[0]), layout.to_tree())
        decoded = decode_once(identity, files, self._decode)
        if fingerprint not in (None, decoded.fingerprint):
            raise BadInput(f"data.path: {files[0]} or a file beside it changed during the run.")
        self.fingerprint, self.arrays = decoded.fingerprint, decoded.arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return ClickLog, (self._files, self._layout, self.fingerprint)

    def __len__(self) -> int:
        return len(self.arrays["labels"])

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        ids, rows = self.arrays["ids"], np.arange(len(self))
        hashes = hash_sequences(ids, np.append(self.arrays["starts"], len(ids)))
        return hashes ^ hash_rows(self.arrays["floats"], rows)

    def batch(self, rows: Rows, scale: Standardise, device: torch.device) -> Batch:
        ids = self.arrays["ids"]
        sizes, floats, labels = (
            self.arrays[name].take(rows, axis=0) for name in ("sizes", "floats", "labels")
        )
        if len(ids) == self.arrays["sizes"].size:
            ids = ids.reshape(len(self), -1).take(rows, axis=0).ravel()
        else:
            ids = ids.take(spans(self.arrays["starts"][rows], sizes.sum(1, dtype=np.intp)))
        targets = torch.from_numpy(labels.astype(np.float32)).to(device)
        return Batch(slot_inputs(ids, sizes, floats, scale, device), targets)

    def _decode(self) -> Decoded:
        """Through files, since the examples may not fit in memory."""
        with ExitStack() as stack:
            names = (*Examples._fields, "starts")
            spools = {
                n: stack.enter_context(tempfile.TemporaryFile(dir=cache_dir())) for n in names
            }
            lengths, arrays = Counter[str](), {}
            for examples in (block for path in self._files for block in parse(path, self._layout)):
                counts = examples.sizes.sum(1, dtype=np.intp)
                arrays = examples._asdict() | {"starts": lengths["ids"] + counts.cumsum() - counts}
                for name, array in arrays.items():
                    spools[name].write(array.tobytes())
                    lengths[name] += len(array)
            if not arrays:
                raise BadInput(f"{self._files[0]} has a header and no examples.")
            for name, last in arrays.items():
                shape = (lengths[name], *last.shape[1:])
                spools[name].flush()
                # A file of no bytes cannot be mapped.
                mapped = partial(np.memmap, spools[name], mode="r") if last.size else np.empty
                arrays[name] = mapped(shape=shape, dtype=last.dtype)
            return Decoded(arrays)


@dataclass(frozen=True)
class Selection:
    """Of each block, shuffled by `seed`, the part from `low` to `high`. It needs no memory."""

    total: int
    low: float = 0.0
    high: float = 1.0
    seed: int = 0
    limit: int | None = None

    def __len__(self) -> int:
        return self._before(self.total)

    @property
    def blocks(self) -> int:
        starts = range(0, self.total, _BLOCK)
        return sum(self._before(start) < len(self) for start in starts)

    def rows(self, block: int) -> Rows:
        start, stop = block * _BLOCK, min((block + 1) * _BLOCK, self.total)
        keys = np.arange(start, stop, dtype=np.uint64) + np.uint64(derive_seed(self.seed, "split"))
        skipped = round(stop * self.low) - round(start * self.low)
        count = self._before(stop) - self._before(start)
        return start + np.sort(mix(keys).argsort()[skipped : skipped + count])

    def _before(self, row: int) -> int:
        return min(round(row * self.high) - round(row * self.low), self.limit or row)


@dataclass(frozen=True)
class ClickSplit(Split):
    log: ClickLog
    selection: Selection
    scale: Standardise

    def __len__(self) -> int:
        return len(self.selection)

    @property
    def hashes(self) -> NDArray[np.uint64] | None:
        if len(self.log) > _MOST_HASHED:
            return None
        blocks = map(self.selection.rows, range(self.selection.blocks))
        return self.log.hashes.take(np.concatenate(list(blocks)))

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        return self._read(self._cut(self._shuffled(seed), batch_size), device, shard)

    def share(
        self, batch_size: int, seed: int, device: torch.device, rank: int, readers: int
    ) -> Iterator[Batch]:
        """Reads batches rank, rank + readers, ... of the epoch, and no others."""
        batches = self._cut(self._shuffled(seed), batch_size)
        return self._read(itertools.islice(batches, rank, None, readers), device, WHOLE)

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        blocks = map(self.selection.rows, range(self.selection.blocks))
        return self._read(self._cut(blocks, batch_size), device, shard)

    def _read(self, batches: Iterator[Rows], device: torch.device, shard: Shard) -> Iterator[Batch]:
        for rows in itertools.islice(batches, shard.skipped, None):
            if len(own := rows[shard.rows(len(rows))]):
                yield self.log.batch(own, self.scale, device)

    def _shuffled(self, seed: int) -> Iterator[Rows]:
        generator = torch.Generator().manual_seed(seed)
        for blocks in torch.randperm(self.selection.blocks, generator=generator).split(
            _WINDOW_BLOCKS
        ):
            window = np.concatenate([self.selection.rows(block) for block in blocks.tolist()])
            yield window[torch.randperm(len(window), generator=generator).numpy()]

    def _cut(self, pieces: Iterator[Rows], batch_size: int) -> Iterator[Rows]:
        waiting = np.empty(0, np.intp)
        for size in self.sizes(batch_size):
            while len(waiting) < size:
                waiting = np.concatenate([waiting, next(pieces)])
            yield waiting[:size]
            waiting = waiting[size:]
