"""A table whose columns are found by name, and whose rows can be pointed to in a message."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.errors import BadInput, nearest


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def listed(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:80] for name in names[:most]) + more


@dataclass(frozen=True)
class Sheet:
    source: str
    table: pa.Table
    # Such as "line 12", for a row's index.
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    # Empty unless it was a text file.
    delimiter: str = ""
    # What the user should know of how it was read.
    remarks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not len(self):
            raise BadInput(f"{self.source} has no rows of data.")
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise BadInput(f"{self.source} has several columns named '{twice[0]}'. Rename them.")

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def names(self) -> list[str]:
        return [" ".join(name.split()) for name in self.table.column_names]

    @cached_property
    def _positions(self) -> dict[str, int]:
        """By exact name, and by folded name where only one column has it."""
        loose = Counter(map(folded, self.names))
        positions = {folded(n): i for i, n in enumerate(self.names) if loose[folded(n)] == 1}
        return positions | {name: i for i, name in enumerate(self.names)}

    def position(self, name: str, wanted_by: str = "The model") -> int:
        position = self._positions.get(name, self._positions.get(folded(name)))
        if position is None:
            guess = nearest(name, self.names)
            hint = f"Did you mean '{guess}'? " if guess else ""
            raise BadInput(
                f"{wanted_by} needs the column '{name}', which {self.source} lacks. {hint}"
                + " ".join([f"Its header has: {listed(self.names, 30)}.", *self.remarks])
            )
        return position

    def column(self, name: str) -> pa.Array:
        column = self.table.column(self.position(name))
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_string(column.type):  # In one piece, it may pass 2 GiB.
            column = column.cast(pa.large_string())
        return column.combine_chunks()

    def at(self, row: int, name: str) -> str:
        return f"{self.source}, {self.place(row)}, column '{name}'"

    def only(self, keep: NDArray[Any]) -> Self:
        if keep.all():
            return self
        rows, place = np.flatnonzero(keep), self.place
        return replace(self, table=self.table.filter(keep), place=lambda row: place(rows[row]))
