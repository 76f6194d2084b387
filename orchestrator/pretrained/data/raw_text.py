"""The raw text that a model is given: columns of a table, lines of a file, or strings."""

import logging
import os
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from orchestrator.data.plain_text import UNPACKING_ERRORS, decode, open_unpacked
from orchestrator.data.preprocessing import Inputs
from orchestrator.data.text.files import normalised
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.data.inputs import PretrainedInputs

if TYPE_CHECKING:
    from orchestrator.tables.sheets.sheet import Sheet

_log = logging.getLogger(__name__)

# The rows' texts, for each column.
Texts: TypeAlias = list[list[str]]

_ROWS = (list, tuple, np.ndarray, dict)
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".jsonl", ".gz")


class RawTextInputs(PretrainedInputs):
    # That of the training data, for a file that is not Unicode.
    encoding: str | None = None

    @abstractmethod
    def input_columns(self) -> list[str]: ...

    @abstractmethod
    def prepared(self, texts: Texts) -> Inputs: ...

    def of_sheet(self, sheet: "Sheet") -> Inputs:
        return self.prepared(texts_in_sheet(sheet, self.input_columns()))

    def names_files(self, inputs: Any) -> bool:
        """A string is a text, unless it stands alone and ends as the name of a table does."""
        if isinstance(inputs, str):
            return inputs.lower().endswith(_FILE_SUFFIXES)
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        return all(isinstance(item, os.PathLike) for item in given)

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        """A .txt file has a text on each line. Any other is a table."""
        from orchestrator.tables.sheets.sources import read_sheet

        if len(paths) != 1:
            raise BadInput(f"--input: the model takes one table, but {len(paths)} were given.")
        columns = self.input_columns()
        if paths[0].suffix.lower() != ".txt" or len(columns) > 1:
            sheet = read_sheet(paths[0], columns, self.encoding, predicting=True)
            for remark in sheet.remarks:
                _log.warning("%s", remark)
            return self.of_sheet(sheet)
        if not (text := normalised(read_text(paths[0], self.encoding)).rstrip()):
            raise BadInput(f"--input: {paths[0]} is empty.")
        return self.prepared([[line.strip() for line in text.split("\n")]])

    def take(self, values: list[Any], shape: Shape, batch_size: int) -> Inputs:
        """A table, one string, or a sequence of strings or of pairs."""
        from orchestrator.tables.sheets.sources import sheet_of

        value, columns = (
            [values[0]] if isinstance(values[0], str) else values[0],
            self.input_columns(),
        )
        if isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 0) == 1:
            rows = [row if isinstance(row, _ROWS) else [row] for row in value]
            if not any(isinstance(row, dict) for row in rows):
                if {len(row) for row in rows} != {len(columns)}:
                    raise BadInput(f"The model takes {len(columns)} text(s) for each example.")
                value = dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
        return self.of_sheet(sheet_of(value))


def read_text(path: Path, encoding: str | None) -> str:
    try:
        with open_unpacked(path) as file:
            return decode(file.read(), path, encoding)
    except (*UNPACKING_ERRORS, OSError) as error:
        if reason := getattr(error, "strerror", None):
            raise BadInput(f"{path} cannot be read ({reason}).") from None
        raise BadInput(f"{path} is cut or corrupt ({error}). Get it again.") from None


def texts_in_sheet(sheet: "Sheet", columns: list[str]) -> Texts:
    """Trimmed, and with one spelling of line ends and accents. An empty cell is an empty text."""
    for name in columns:
        if (kind := sheet.chunks(name).type).num_fields:
            raise BadInput(f"{sheet.source}: the column '{name}' holds {kind}, which is no text.")
    return [[normalised(cell).strip() for cell in sheet.texts(name)] for name in columns]
