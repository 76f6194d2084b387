"""A hash table from 64-bit ids to row numbers, which works on whole arrays of ids."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.hashing import mix

Ids: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.intp]

# Bounds the temporary arrays of a rebuild.
_PLACED_AT_ONCE = 1 << 16


def make_room(array: NDArray[Any], length: int) -> None:
    """Grows in place, so that memory never holds two copies. No view of it may be alive."""
    if length > len(array):
        array.resize((length + length // 16, *array.shape[1:]), refcheck=False)


class IdIndex:
    """Open addressing, at most half full. Rows count from 1, and 0 means absent."""

    def __init__(self) -> None:
        self._ids: Ids = np.zeros(1, np.uint64)
        self._cells = np.zeros(16, np.uint32)
        self._count = self._placed = 0

    def __len__(self) -> int:
        return self._count

    def ids_of(self, rows: Rows) -> Ids:
        return self._ids.take(rows)

    def add(self, ids: Ids) -> Rows:
        """The rows given to these ids, which must be distinct and new."""
        first, self._count = self._count + 1, self._count + len(ids)
        make_room(self._ids, self._count + 1)
        self._ids[first : self._count + 1] = ids
        return np.arange(first, self._count + 1)

    def find(self, ids: Ids) -> Rows:
        self._place_added()
        at = self._home(ids)
        rows = self._cells.take(at).astype(np.intp)
        pending = np.flatnonzero((self._ids.take(rows) != ids) & (rows != 0))
        at, stride = at[pending], 0
        while len(pending):
            stride += 1
            at = (at + stride) & (len(self._cells) - 1)
            rows[pending] = met = self._cells.take(at)
            other = np.flatnonzero((self._ids.take(met) != ids[pending]) & (met != 0))
            pending, at = pending[other], at[other]
        return rows

    def _home(self, ids: Ids) -> Rows:
        return (mix(ids) >> np.uint64(65 - len(self._cells).bit_length())).astype(np.intp)

    def _place_added(self) -> None:
        if 2 * self._count > len(self._cells):
            self._cells = np.zeros(1 << (2 * self._count).bit_length(), np.uint32)
            self._placed = 0
        for done in range(self._placed, self._count, _PLACED_AT_ONCE):
            rows = np.arange(done, min(done + _PLACED_AT_ONCE, self._count)) + 1
            at, stride = self._home(self._ids.take(rows)), 0
            while len(rows):
                # Of several rows that want one free cell, one gets it and the others move on.
                free = np.flatnonzero(self._cells.take(at) == 0)
                self._cells[at[free]] = rows[free]
                lost = np.flatnonzero(self._cells.take(at) != rows)
                stride += 1
                rows, at = rows[lost], (at[lost] + stride) & (len(self._cells) - 1)
        self._placed = self._count
