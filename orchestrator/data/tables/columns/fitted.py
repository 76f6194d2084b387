"""What training found out about a table's columns. Checkpoints hold it."""

from typing import Literal

from pydantic import Field

from orchestrator.schema import Config


class Spelling(Config):
    """How the user's files write their values."""

    missing: list[str]
    decimal: Literal["point", "comma"] | None
    match_case: bool
    # The training file's decimal mark under its delimiter, for a file too short to show its own.
    habits: dict[str, str]
    encoding: str | None = Field(default=None, exclude_if=lambda name: name is None)


class NumberColumn(Config):
    name: str
    mean: float
    std: float
    # Whether a second input marks the missing values, which are read as the mean.
    gaps: bool


class CategoryColumn(Config):
    name: str
    # Each has an input. Any other category leaves them all at zero.
    categories: list[str]


class FittedColumns(Config):
    spelling: Spelling
    numbers: list[NumberColumn]
    categories: list[CategoryColumn]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.numbers] + [c.name for c in self.categories]

    @property
    def number_width(self) -> int:
        return sum(1 + column.gaps for column in self.numbers)

    @property
    def width(self) -> int:
        return self.number_width + sum(len(column.categories) for column in self.categories)
