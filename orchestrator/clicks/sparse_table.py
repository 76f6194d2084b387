"""Rows keyed by id, with their optimiser. It needs no PyTorch, which keeps servers small."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.clicks.id_index import IdIndex, Ids, Rows, make_room
from orchestrator.data.hashing import mix
from orchestrator.schema import Config, NonNegative, Positive

Floats: TypeAlias = NDArray[np.float32]

# A record is a row's values and then these. They are also names in a state dict.
STATISTICS = ("squares", "shows", "clicks")
_SQUARES, _SHOWS, _CLICKS = range(-len(STATISTICS), 0)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class TableRules(Config):
    lr: NonNegative = 0.05
    # Added to the sum of squared gradients, so that a rare id takes small steps.
    damping: Positive = 1.0
    init: NonNegative = 0.0
    # Thresholds on a row's score, which is non-clicks + click_weight * clicks.
    admit: NonNegative = 0.0
    evict: NonNegative = 0.0
    click_weight: NonNegative = 1.0
    # What remains of the counts after each epoch.
    decay: float = Field(default=1.0, gt=0, le=1)


@dataclass(frozen=True)
class TableSpec:
    width: int
    seed: int
    rules: TableRules


class Update(NamedTuple):
    """What one batch adds up to, for each of its distinct ids."""

    gradients: Floats
    shows: Floats
    clicks: Floats


class SparseTable:
    """Row 0 stays zero, and stands for every id that has no row."""

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec
        self.clear()

    def __len__(self) -> int:
        return len(self._index)

    def clear(self) -> None:
        self._index = IdIndex()
        self._records = np.zeros((1, self.spec.width + len(STATISTICS)), np.float32)

    def find(self, ids: Ids) -> Rows:
        return self._index.find(ids)

    def find_or_create(self, ids: Ids) -> Rows:
        """For distinct ids. Their row numbers hold until the epoch ends."""
        rows = self._index.find(ids)
        new = np.flatnonzero(rows == 0)
        if len(new):
            rows[new] = self.extend(ids[new], self._first_records(ids[new]))
        return rows

    def read(self, rows: Rows) -> Floats:
        records = self._records.take(rows, axis=0)
        if self.spec.rules.admit:
            records[~self._admitted(records)] = 0
        return np.ascontiguousarray(records[:, :_SQUARES])

    def apply(self, rows: Rows, update: Update) -> None:
        """Row-wise Adagrad: one sum of squares for each row, which includes this step's."""
        rules, gradients = self.spec.rules, update.gradients
        records = self._records.take(rows, axis=0)
        if rules.admit:
            gradients = gradients * self._admitted(records)[:, None]
        records[:, _SQUARES] += np.einsum("ij,ij->i", gradients, gradients) / self.spec.width
        rates = rules.lr / np.sqrt(records[:, _SQUARES] + rules.damping)
        records[:, :_SQUARES] -= gradients * rates[:, None]
        records[:, _SHOWS] += update.shows
        records[:, _CLICKS] += update.clicks
        # As opaque items, records are copied whole instead of number by number.
        whole = np.dtype((np.void, self._records.strides[0]))
        self._records.view(whole).put(rows, records.view(whole))

    def end_epoch(self) -> None:
        rules = self.spec.rules
        if rules.decay < 1:
            self._records[:, _SHOWS:] *= rules.decay
        if rules.evict:
            kept = np.flatnonzero(self._scores(self._records) >= rules.evict)
            ids, records = self.export(kept)
            self.clear()
            self.extend(ids, records)

    def export(self, rows: Rows) -> tuple[Ids, Floats]:
        return self._index.ids_of(rows), self._records.take(rows, axis=0)

    def rows_by_id(self) -> Rows:
        """An order that depends neither on the shards nor on when ids were first met."""
        return self._index.ids_of(np.arange(1, len(self) + 1)).argsort() + 1

    def extend(self, ids: Ids, records: Floats) -> Rows:
        """Adds ids that the table does not have."""
        first, rows = len(self) + 1, self._index.add(ids)
        make_room(self._records, len(self) + 1)
        self._records[first : len(self) + 1] = records
        return rows

    def _first_records(self, ids: Ids) -> Floats:
        spec = self.spec
        records = np.zeros((len(ids), self._records.shape[1]), np.float32)
        if spec.rules.init:
            # One hash gives four values of 16 bits.
            streams = np.arange(1, (spec.width + 3) // 4 + 1, dtype=np.uint64) * _GOLDEN
            words = mix(streams[:, None] + mix(ids ^ np.uint64(spec.seed)))
            draws = np.ascontiguousarray(words.T, "<u8").view("<i2")[:, : spec.width]
            np.multiply(draws, np.float32(spec.rules.init / (1 << 15)), out=records[:, :_SQUARES])
        return records

    def _scores(self, records: Floats) -> Floats:
        return records[:, _SHOWS] + (self.spec.rules.click_weight - 1) * records[:, _CLICKS]

    def _admitted(self, records: Floats) -> NDArray[np.bool_]:
        """A row that has learnt something stays admitted when its counts decay."""
        return (self._scores(records) >= self.spec.rules.admit) | (records[:, _SQUARES] > 0)
