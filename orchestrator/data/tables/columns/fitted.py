"""What the user says about a table, and what training found out. Checkpoints hold both."""

from typing import Literal

from pydantic import Field

from orchestrator.data.dataset import DataConfig
from orchestrator.data.plain_text import Encoding
from orchestrator.schema import Config, Text


class TableOptions(DataConfig):
    test_path: Text | None = None
    label: Text | None = None
    # Follows task.name. Unless it is classification or regression, the labels decide.
    task: str | None = None
    # Columns whose kind is not left to their cells.
    numeric: list[Text] = []
    categorical: list[Text] = []
    ignore: list[Text] = []
    max_categories: int = Field(default=100, ge=1, le=10_000)
    missing: list[Text] = ["NA", "N/A", "#N/A", "NaN", "NULL", "?"]
    decimal: Literal["point", "comma"] | None = None
    match_case: bool = False
    encoding: Encoding | None = None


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
