"""A language model's batches: sequences in rows, and the places whose next token is scored.

A batch has the same sequences whether or not they are packed, and so the same loss. Its targets
are each sequence's number of scored tokens, their places in the flattened rows, and the tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from orchestrator.cuda import upload
from orchestrator.data.dataset import Batch
from orchestrator.data.splitting import Indices
from orchestrator.data.text.token_stream import NO_TARGET
from orchestrator.pretrained.data.sequences import Sequences, SequenceSplit
from orchestrator.pretrained.files import Files

# In a row of this width, attention costs about as much as the rest of a small model does.
_ATTENTION_WIDTH = 2048
# A CPU runs one row at a time. Narrower rows lose more by their calls than they save in attention.
_CPU_WIDTH = 384


def next_tokens(
    sequences: Sequences, rows: Indices, files: Files, pad_id: int, packed_width: int | None
) -> SequenceSplit:
    """Sequences share rows of at most `packed_width`, if that is given."""
    maker = _Batches(sequences, pad_id, packed_width or 0)
    pack = maker.packed if packed_width else None
    return SequenceSplit(sequences, rows, files, maker.padded, pack, scores_tokens=True)


@dataclass(frozen=True)
class _Batches:
    """A sequence's last token is only a target. With `buckets`, batches have but a few shapes."""

    sequences: Sequences
    pad_id: int
    most_width: int

    def padded(self, chosen: Indices, device: torch.device, buckets: Sequence[int]) -> Batch:
        inputs = self.sequences.padded(chosen, self.pad_id, torch.device("cpu"), buckets)
        inputs.pop("scored", None)
        inputs = {name: column[:, :-1] for name, column in inputs.items()}
        starts = np.arange(len(chosen)) * inputs["input_ids"].shape[1]
        return self._batch(inputs, chosen, starts, device, bool(buckets))

    def packed(self, chosen: Indices, device: torch.device, buckets: Sequence[int]) -> Batch:
        """transformers keeps apart the sequences of a row whose positions begin again at 0."""
        lengths = self.sequences.lengths(chosen) - 1
        if buckets:
            count, width, rows = _bucketed_layout(lengths, buckets[-1] - 1)
        elif device.type == "cpu":
            count, width, rows = _narrow_layout(lengths, min(_CPU_WIDTH, self.most_width))
        else:
            count, width, rows = _tightest_layout(lengths, self.most_width)
        ids, positions = np.full(count * width, self.pad_id), np.zeros(count * width, np.int64)
        free, starts = np.arange(count) * width, np.zeros_like(lengths)
        for number, (first, length) in enumerate(
            zip(self.sequences.ends[chosen], lengths, strict=True)
        ):
            starts[number] = start = free[rows[number]]
            free[rows[number]] += length
            ids[start : start + length] = self.sequences.columns["input_ids"][first:][:length]
            positions[start : start + length] = np.arange(length)
        arrays = {"input_ids": ids, "position_ids": positions}
        inputs = {name: torch.from_numpy(a).view(count, width) for name, a in arrays.items()}
        return self._batch(inputs, chosen, starts, device, bool(buckets))

    def _batch(
        self,
        inputs: dict[str, Tensor],
        chosen: Indices,
        starts: Indices,
        device: torch.device,
        bucketed: bool,
    ) -> Batch:
        ends, columns = self.sequences.ends, self.sequences.columns
        places, tokens = [], []
        for row, start in zip(chosen, starts, strict=True):
            following = slice(ends[row] + 1, ends[row + 1])
            ids = columns["input_ids"][following]
            scored = columns["scored"][following] if "scored" in columns else np.ones(len(ids))
            places.append(start + np.flatnonzero(scored))
            tokens.append(ids[scored > 0])
        counts = np.array(list(map(len, places)))
        size = counts.sum()
        if bucketed:
            room = inputs["input_ids"].numel()
            usual = math.ceil(room * min(2 * self._scored_share, 1))
            size = usual if size <= usual else room
        spare = 0, size - counts.sum()
        targets = [
            counts,
            np.pad(np.concatenate(places), spare),
            np.pad(np.concatenate(tokens), spare, constant_values=NO_TARGET),
        ]
        return Batch(
            {name: upload(column.contiguous(), device) for name, column in inputs.items()},
            [upload(torch.from_numpy(part).long(), device) for part in targets],
        )

    @cached_property
    def _scored_share(self) -> float:
        return float(np.mean(self.sequences.columns.get("scored", 1)))


def _spread(lengths: Indices, count: int) -> tuple[int, Indices]:
    """The longest goes first, into the emptiest row. Gives the width, and each sequence's row."""
    loads, rows = np.zeros(count, np.int64), np.zeros_like(lengths)
    for number in np.argsort(-lengths, kind="stable"):
        rows[number] = loads.argmin()
        loads[rows[number]] += lengths[number]
    return int(loads.max()), rows


def _narrow_layout(lengths: Indices, most_width: int) -> tuple[int, int, Indices]:
    """The longest goes first, into the first row with room. One that is wider stands alone."""
    loads, rows = np.zeros_like(lengths), np.zeros_like(lengths)
    for number in np.argsort(-lengths, kind="stable"):
        rows[number] = ((loads == 0) | (loads + lengths[number] <= most_width)).argmax()
        loads[rows[number]] += lengths[number]
    return int(rows.max()) + 1, int(loads.max()), rows


def _tightest_layout(lengths: Indices, most_width: int) -> tuple[int, int, Indices]:
    """The number of rows, their width and each sequence's row, for the least work."""
    layouts = []
    for count in range(math.ceil(lengths.sum() / most_width), len(lengths) + 1):
        width, rows = _spread(lengths, count)
        if width <= most_width:
            layouts.append((count, width, rows))
        if width == lengths.max():
            break
    return min(layouts, key=lambda layout: layout[0] * layout[1] * (_ATTENTION_WIDTH + layout[1]))


def _bucketed_layout(lengths: Indices, longest: int) -> tuple[int, int, Indices]:
    """A part of a row as wide as the `longest` of all sequences, or 1, 2, 3, 4, 6, 8... rows."""
    count = 1
    while (spread := _spread(lengths, count))[0] > longest:
        count = min(count + max(1 << count.bit_length() >> 2, 1), len(lengths))
    parts = (longest // 8, longest // 4, longest // 2) if count == 1 else ()
    return count, next((w for w in parts if w >= spread[0]), longest), spread[1]
