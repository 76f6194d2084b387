"""What training found out about a table's columns. Checkpoints hold it.

A field is stored only where it differs from its default, so that a table which is read by the
rules of `data.version=1` keeps its fingerprint.
"""

from typing import Any, Literal

from pydantic import Field

from orchestrator.data.plain_text import UNCHECKED
from orchestrator.schema import Config

DateOrder = Literal["day_first", "month_first"]
# How a plain number stands for a date: as 20230131, by Unix time, or as spreadsheets count days.
Counting = Literal["digits", "seconds", "milliseconds", "days"]


def _unless(default: Any) -> Any:
    return Field(default=default, exclude_if=lambda value: value == default)


class Spelling(Config):
    """How the user's files write their values."""

    missing: list[str]
    decimal: Literal["point", "comma"] | None
    match_case: bool
    # The training file's decimal mark under its delimiter, for a file too short to show its own.
    habits: dict[str, str]
    # The training file's unit of each column that had one.
    units: dict[str, str] = _unless({})
    dates: DateOrder | None = _unless(None)
    date_format: str | None = _unless(None)
    encoding: str | None = Field(default=None, exclude_if=lambda name: name in (None, UNCHECKED))
    delimiter: str | None = _unless(None)
    sheet: str | None = _unless(None)
    columns: list[str] = _unless([])
    quotes: bool | None = _unless(None)
    # The cells of the training file's further header rows, which other files may have too.
    headings: list[str] = _unless([])
    version: Literal[1, 2, 3] = _unless(1)


class NumberColumn(Config):
    name: str
    mean: float
    std: float
    # Whether a second input marks the missing values, which are read as the mean.
    gaps: bool
    # The least and the greatest size among training's numbers other than 0.
    sizes: list[float] = _unless([])


class DateColumn(Config):
    name: str
    order: DateOrder | None
    counting: Counting | None
    # Named as in `dates.PARTS`.
    parts: list[NumberColumn]


class CategoryColumn(Config):
    name: str
    # Each has an input. Any other category leaves them all at zero.
    categories: list[str]


class FittedColumns(Config):
    """The inputs are the numbers, the dates' parts and the categories, in that order."""

    spelling: Spelling
    numbers: list[NumberColumn]
    dates: list[DateColumn] = _unless([])
    categories: list[CategoryColumn]

    @property
    def names(self) -> list[str]:
        return [c.name for kind in (self.numbers, self.dates, self.categories) for c in kind]

    @property
    def measures(self) -> list[NumberColumn]:
        return [*self.numbers, *(part for column in self.dates for part in column.parts)]

    @property
    def number_width(self) -> int:
        return sum(1 + column.gaps for column in self.measures)

    @property
    def width(self) -> int:
        return self.number_width + sum(len(column.categories) for column in self.categories)
