"""A table whose columns are found by name, and whose rows can be pointed to in a message."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput, nearest


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", re.sub("([a-z])([A-Z])", r"\1 \2", name).casefold())


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


class EmptyTable(BadInput):
    @classmethod
    def at(cls, source: object) -> Self:
        return cls(f"{source} has no rows of data.")


@dataclass(frozen=True)
class Wanted:
    """What is known of a table before it is read. Fields with no comment are keys of `data`."""

    # Columns that the header should have. They tell it from titles, and its sheet from others.
    names: Sequence[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    columns: Sequence[str] = ()
    quotes: bool | None = None
    version: int = 3
    # The training file's `Sheet.headings`. With them, no other row is taken for a second header.
    headings: Sequence[str] | None = None
    # Otherwise `sheet` was named for another file, and this one may have a single other sheet.
    strict: bool = False
    # Then a row is left out only if it cannot be an example, since each one is owed an answer.
    predicting: bool = False

    @property
    def tidy(self) -> bool:
        """Whether rows that are no examples are looked for. At first, every row was one."""
        return self.version > 1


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
    # The folded cells of the header's further rows, such as units.
    headings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not len(self):
            raise EmptyTable.at(self.source)

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def header(self) -> list[str]:
        return [" ".join(name.split()) for name in self.table.column_names]

    @cached_property
    def names(self) -> list[str]:
        """A name that comes again is numbered, as in `Other (2)`."""
        names, taken, times = [], set(self.header), Counter[str]()
        for name in self.header:
            times[name] += 1
            while times[name] > 1 and f"{name} ({times[name]})" in taken:
                times[name] += 1
            names.append(f"{name} ({times[name]})" if name and times[name] > 1 else name)
        return names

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
            if any(cell.replace(".", "", 1).isdecimal() for cell in self.names):
                hint += "If it has no header, name its columns with data.columns=[a,b,c]. "
            if len(self.names) == 1 and self.delimiter:
                hint += "If it has several columns, name the mark between them in data.delimiter. "
            raise BadInput(
                f"{wanted_by} needs the column '{name}', which {self.source} lacks. {hint}"
                + " ".join([f"Its header has: {listed(self.names, 30)}.", *self.remarks])
            )
        return position

    def namesakes(self, name: str, wanted_by: str = "The model") -> list[int]:
        """The positions of all the columns that the file calls so."""
        first = self.position(name, wanted_by)
        return [i for i, written in enumerate(self.header) if written == self.names[first]] or [
            first
        ]

    def chunks(self, name: str) -> pa.ChunkedArray:
        column = self.table.column(self.position(name))
        return (
            column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        )

    def column(self, name: str) -> pa.Array:
        column = self.chunks(name)
        if pa.types.is_string(column.type):  # In one piece, it may pass 2 GiB.
            column = column.cast(pa.large_string())
        return column.combine_chunks()

    def strings(self, name: str) -> pa.Array:
        """Each cell as it is written, or null."""
        column = self.column(name)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            return column.cast(pa.large_string())
        except pa.ArrowException:
            raise BadInput(
                f"{self.source}: the column '{name}' holds {column.type}, which is neither "
                f"numbers nor text. Leave it out with data.ignore=[{name}]."
            ) from None

    def texts(self, name: str) -> list[str]:
        """Each cell as it is written. No cell is taken for a number or a gap."""
        return list(self.strings(name).fill_null("").to_pylist())

    def folded_row(self, row: int) -> list[str]:
        """Of a sheet whose cells are all text."""
        return [folded(column[row].as_py() or "") for column in self.table.columns]

    def at(self, row: int, name: str) -> str:
        return f"{self.source}, {self.place(row)}, column '{name}'"

    def remarking(self, *remarks: str) -> Self:
        return replace(self, remarks=(*self.remarks, *remarks))

    def only(self, keep: NDArray[Any]) -> Self:
        if keep.all():
            return self
        rows, place = np.flatnonzero(keep), self.place
        whole = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
        table = self.table.slice(rows[0], len(rows)) if whole else self.table.filter(keep)
        return replace(self, table=table, place=lambda row: place(rows[row]))

    def sample(self, count: int) -> Self:
        """Rows from all over the table, for what need not be asked of every one."""
        if len(self) <= count:
            return self
        # One from each stretch, since a fixed step could keep to one hour of the day.
        bounds = np.arange(count + 1) * len(self) // count
        rows = np.random.RandomState(0).randint(bounds[:-1], bounds[1:])
        starts = np.cumsum([0, *map(len, batches := self.table.to_batches())])
        parts = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        # A table's own `take` would first join its chunks.
        taken = [
            b.take(part - start) for b, part, start in zip(batches, parts, starts, strict=False)
        ]
        place = self.place
        return replace(self, table=pa.Table.from_batches(taken), place=lambda row: place(rows[row]))
