"""A sheet from a file or from a table in memory."""

import gzip
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.data.limits import require_unpackable
from orchestrator.data.plain_text import decode, open_unpacked
from orchestrator.data.tables.sheets.delimited import read_delimited
from orchestrator.data.tables.sheets.sheet import Sheet
from orchestrator.errors import BadInput

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_sheet(path: Path, expected: Sequence[str], encoding: str | None = None) -> Sheet:
    """The content tells the format. `expected` names columns that the header should have."""
    try:
        with open_unpacked(path) as file:
            if file.peek(4)[:4] == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv"):
                return _read_parquet(path)
            # Nothing is kept until the size is known.
            while isinstance(file, gzip.GzipFile) and file.read(1 << 22):
                require_unpackable(file.tell(), path, "Unpack it first.")
            file.seek(0)
            content = file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{path} is cut or corrupt ({error}). Get it again.") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror}).") from None
    if content.startswith(_WORKBOOKS):
        raise BadInput(f"{path} is a workbook or a zip archive. Save the table as CSV or Parquet.")
    remarks: list[str] = []
    # Ctrl-Z ends some files from Windows.
    content = decode(content, path, encoding, warn=remarks.append).removesuffix("\x1a").encode()
    return replace(read_delimited(path, content, expected), remarks=tuple(remarks))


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
