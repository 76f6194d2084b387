"""A sheet from a file or from a table in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.data.tables.sheets.delimited import read_delimited
from orchestrator.data.tables.sheets.sheet import Sheet
from orchestrator.errors import BadInput


def read_sheet(path: Path, expected: Sequence[str]) -> Sheet:
    """The content tells the format. `expected` names columns that the header should have."""
    try:
        with path.open("rb") as file:
            parquet = file.read(4) == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv")
        return _read_parquet(path) if parquet else read_delimited(path, expected)
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror}).") from None


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return Sheet(str(path), file.read())
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path} is cut or corrupt ({error}). Save it again.") from None


def sheet_of(frame: Any) -> Sheet:
    """From a data frame, an Arrow table, a mapping of columns, or a list of rows as mappings."""
    try:
        if isinstance(frame, list):
            return Sheet("The input", pa.Table.from_struct_array(pa.array(frame)))
        if isinstance(frame, Mapping) or hasattr(frame, "iloc"):
            columns = [_column(values) for _, values in frame.items()]
            return Sheet("The input", pa.table(columns, [str(name) for name in frame]))
        return Sheet("The input", pa.table(frame))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise BadInput(
            "This model takes a table with named columns, such as a DataFrame, "
            f"but the {type(frame).__name__} is none ({error})."
        ) from None


def _column(values: Any) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # Mixed types are read as a CSV's would be.
        return pa.array([None if value is None else str(value) for value in values])
