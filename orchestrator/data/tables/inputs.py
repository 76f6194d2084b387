"""How a table's columns become a network's input."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Preprocessing
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.schema import Config

if TYPE_CHECKING:
    from orchestrator.data.tables.sheets.sheet import Sheet

_log = logging.getLogger(__name__)


class Spelling(Config):
    """How the user's files write their values."""

    missing: list[str]
    decimal: Literal["point", "comma"] | None
    match_case: bool
    # The training file's decimal mark under its delimiter, for a file too short to show its own.
    habits: dict[str, str]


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


@PREPROCESSINGS.register("table")
class TableInputs(Preprocessing):
    name: str = "table"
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

    def expand(self, rows: Tensor) -> Tensor:
        """Rows are kept with one value per category column: the input that it sets, or -1."""
        if not self.categories:
            return rows
        numbers = rows.shape[1] - len(self.categories)
        inputs = torch.nn.functional.pad(rows[:, :numbers], (0, self.width - numbers))
        places = rows[:, numbers:].long()
        return inputs.scatter_add_(1, places.clamp(min=0), (places >= 0).to(inputs.dtype))

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        from orchestrator.data.tables.sheets.sources import read_sheet

        if len(paths) != 1:
            raise BadInput(f"--input: the model takes one table, but {len(paths)} were given.")
        return self._inputs(read_sheet(paths[0], self.names), batch_size)

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        from orchestrator.data.tables.sheets.sources import sheet_of

        return self._inputs(sheet_of(values[0]), batch_size)

    def _inputs(self, sheet: "Sheet", batch_size: int) -> Inputs:
        from orchestrator.data.tables.sheets.cells import Cells
        from orchestrator.data.tables.sheets.features import (
            encode,
            read_columns,
            unknown_categories,
        )

        rows = encode(read_columns(Cells(sheet, self.spelling), self), self)
        for remark in unknown_categories(rows, self):
            _log.warning("%s", remark)
        names = [str(row) for row in range(len(rows))]
        return Inputs.sliced(
            names, lambda part: self.expand(torch.from_numpy(rows[part])), batch_size
        )
