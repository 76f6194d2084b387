"""How a table's columns become a network's input."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Preprocessing
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.tables.baseline import boosted_trees
from orchestrator.tables.columns.fitted import FittedColumns

if TYPE_CHECKING:
    from orchestrator.tables.sheets.sheet import Sheet

_log = logging.getLogger(__name__)


@PREPROCESSINGS.register("table")
class TableInputs(FittedColumns, Preprocessing):
    name: str = "table"

    def expand(self, rows: Tensor) -> Tensor:
        """Rows are kept with one value per category column: the input that it sets, or -1."""
        if not self.categories:
            return rows
        numbers = rows.shape[1] - len(self.categories)
        inputs = torch.nn.functional.pad(rows[:, :numbers], (0, self.width - numbers))
        places = rows[:, numbers:].long()
        return inputs.scatter_add_(1, places.clamp(min=0), (places >= 0).to(inputs.dtype))

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        from orchestrator.tables.columns.labelled import read_spelt

        if len(paths) != 1:
            raise BadInput(f"--input: the model takes one table, but {len(paths)} were given.")
        wanted = {"version": max(self.spelling.version, 2), "headings": self.spelling.headings}
        sheet = read_spelt(paths[0], self.names, self.spelling, predicting=True, **wanted)
        return self._inputs(sheet, batch_size)

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        from orchestrator.tables.sheets.sources import sheet_of

        return self._inputs(sheet_of(values[0]), batch_size)

    def extrapolating(self) -> Self:
        numbers = [column.model_copy(update={"sizes": []}) for column in self.numbers]
        return self.model_copy(update={"numbers": numbers})

    def input_columns(self) -> list[str]:
        return self.names

    def baseline(
        self, draw: Callable[[int], Any], classes: int | None, threads: int
    ) -> tuple[nn.Module, int] | None:
        return boosted_trees(draw, self.width, classes, threads)

    def _inputs(self, sheet: "Sheet", batch_size: int) -> Inputs:
        from orchestrator.tables.columns import cells, features

        rows = np.empty((len(sheet), self.number_width + len(self.categories)), np.float32)
        columns = features.read_columns(cells.Cells(sheet, self.spelling), self)
        features.require_same_units(columns, self, sheet.source, "--extrapolate")
        features.encode(columns, self, rows)
        for remark in (*sheet.remarks, *features.doubts(columns, rows, self)):
            _log.warning("%s", remark)
        names = [str(row) for row in range(len(rows))]
        return Inputs.sliced(
            names, lambda part: self.expand(torch.from_numpy(rows[part])), batch_size
        )
