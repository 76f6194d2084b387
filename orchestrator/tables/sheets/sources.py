"""A sheet from a file, an archive, a folder of parts, or a table in memory."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from orchestrator.data.limits import require_unpackable
from orchestrator.data.plain_text import UNPACKING_ERRORS, as_utf8, open_unpacked
from orchestrator.data.remarks import listed
from orchestrator.data.splitting import split_named
from orchestrator.errors import BadInput
from orchestrator.natural_order import natural
from orchestrator.tables.sheets.delimited import read_delimited
from orchestrator.tables.sheets.extra_rows import without_extra_rows
from orchestrator.tables.sheets.sheet import EmptyTable, Sheet, Wanted
from orchestrator.tables.sheets.workbooks import OLD_WORKBOOK, is_workbook, read_workbook

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
# zipfile raises RuntimeError for a password or an unknown compression.
_CORRUPT = (*UNPACKING_ERRORS, zipfile.BadZipFile, RuntimeError)

Load = Callable[[], bytes]


def read_sheet(
    path: Path, expected: Sequence[str], encoding: str | None = None, **wanted: Any
) -> Sheet:
    """The content tells the format. The arguments after `path` are the fields of `Wanted`."""
    asked = Wanted(expected, encoding, **wanted)
    sheet = _read_parts(path, asked) if path.is_dir() else _read_file(path, asked)
    if renamed := [new for old, new in zip(sheet.header, sheet.names, strict=True) if old != new]:
        sheet = sheet.remarking(f"Columns whose name comes again are numbered: {listed(renamed)}.")
    return sheet


def _read_file(path: Path, wanted: Wanted) -> Sheet:
    def load() -> bytes:
        with open_unpacked(path) as file:
            if isinstance(file, io.BufferedReader):  # Its buffer would cost a second copy.
                return path.read_bytes()
            # Nothing is kept until the size is known.
            while file.read(1 << 22):
                require_unpackable(file.tell(), path, "Unpack it first.")
            file.seek(0)
            return bytes(file.read())

    try:
        return _read(str(path), load, wanted)
    except (*_CORRUPT, pa.ArrowException, OSError) as error:
        if reason := getattr(error, "strerror", None):
            raise BadInput(f"{path} cannot be read ({reason}).") from None
        raise BadInput(f"{path} is cut or corrupt ({error}). Get it again.") from None


def _read(source: str, load: Load, wanted: Wanted, unzipped: bool = False) -> Sheet:
    """A large text is not kept. A message that needs the number of a line calls `load` again."""
    content = load()
    if content.startswith(b"PAR1") and not source.lower().endswith((".csv", ".tsv")):
        import pyarrow.parquet

        return Sheet(source, _flat(pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read()))
    if content.startswith(b"ARROW1\0"):
        return Sheet(source, _flat(pa.ipc.open_file(content).read_all()))
    if content.startswith(b"PK\x03\x04") and not is_workbook(content) and not unzipped:
        return _read_zip(source, content, wanted)
    if content.startswith((b"PK\x03\x04", OLD_WORKBOOK)):
        rules = replace(wanted, version=max(wanted.version, 2))
        return without_extra_rows(read_workbook(source, content, wanted), rules)

    def text(content: bytes, warn: Callable[[str], None] = lambda _: None) -> bytes:
        # Ctrl-Z ends some files from Windows.
        return as_utf8(content, source, wanted.encoding, warn).removesuffix(b"\x1a")

    remarks: list[str] = []
    content = text(content, remarks.append)
    if _JSON.match(content):
        return Sheet(source, _flat(_read_json(source, content))).remarking(*remarks)
    sheet = read_delimited(source, content, wanted, lambda: text(load())).remarking(*remarks)
    return without_extra_rows(sheet, wanted)


def _read_zip(source: str, content: bytes, wanted: Wanted) -> Sheet:
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX/|$)", n)]
    tables = [name for name in names if name.lower().endswith(_TABLES)] or names
    chosen = [name for name in names if wanted.sheet in (name, PurePosixPath(name).name)] or tables
    if len(chosen) != 1:
        raise BadInput(
            f"{source} holds {listed(tables) or 'no file'}, and one table is needed. Name it with "
            "data.sheet, or unpack the archive."
        )
    # zipfile gives no more than the size that is stated.
    require_unpackable(archive.getinfo(chosen[0]).file_size, source, "Unpack it first.")
    inner = replace(wanted, sheet=None) if chosen is not tables else wanted
    return _read(f"{source}/{chosen[0]}", lambda: archive.read(chosen[0]), inner, unzipped=True)


def _read_json(source: str, content: bytes) -> pa.Table:
    """JSON Lines, or one list of objects."""
    import pyarrow.json

    try:
        return pyarrow.json.read_json(pa.BufferReader(content))
    except pa.ArrowInvalid:  # A list, a key with both numbers and text, or a fault.
        whole = content.lstrip().startswith(b"[")
    rows: list[Any] = []
    for number, text in enumerate([content] if whole else content.splitlines()):
        try:
            rows += json.loads(text) if whole else [json.loads(text)] if text.strip() else []
        except json.JSONDecodeError as error:
            line = number + error.lineno
            raise BadInput(f"{source}, line {line}: this is not JSON ({error.msg}).") from None
    if not all(isinstance(row, dict) for row in rows):
        raise BadInput(f'{source} should hold an object for each row, such as {{"size": 3}}.')
    return _table_of_rows(rows)


def _read_parts(folder: Path, wanted: Wanted) -> Sheet:
    """As Spark, Dask and pandas write them. A folder named KEY=VALUE adds that column."""
    inside = sorted((f.relative_to(folder) for f in folder.rglob("*") if f.is_file()), key=natural)
    files = [f for f in inside if not any(re.match(r"\.|_[^=]*$", part) for part in f.parts)]
    parts = [f for f in files if re.match(r"part\b|part_|.*\.(parquet|pq)$", f.name, re.I)]
    if not parts or len({split_named(str(part)) for part in parts}) > 1:
        raise BadInput(
            f"{folder} is a folder, and not one of the parts of a single table. Give one file, or "
            f"one as data.path and one as data.test_path. It has: {listed(list(map(str, files)))}."
        )
    sheets, tables = [], []
    for part in parts:
        try:
            sheets.append(_read_file(folder / part, wanted))
        except EmptyTable:  # A partition that no row fell into.
            continue
        table = sheets[-1].table
        for key, _, value in (name.partition("=") for name in part.parts[:-1] if "=" in name):
            if key not in table.column_names:
                text = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                table = table.append_column(key, pa.repeat(text, len(table)))
        tables.append(table)
        if odd := sorted(set(table.column_names) ^ set(tables[0].column_names)):
            raise BadInput(f"{sheets[0].source} and {folder / part} differ in: {listed(odd)}.")
    if not sheets:
        raise EmptyTable.at(folder)
    starts, places = np.cumsum([0, *map(len, sheets)]), [(s.source, s.place) for s in sheets]

    def place(row: int) -> str:
        number = int(np.searchsorted(starts, row, "right")) - 1
        return f"{Path(places[number][0]).name}, {places[number][1](row - starts[number])}"

    try:
        whole = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise BadInput(f"The parts in {folder} differ in a column's type ({error}).") from None
    remarks = [f"{folder} is read as one table, from {listed(list(map(str, parts)), 3)}."]
    if others := [str(file) for file in files if file not in parts]:
        remarks.append(f"These are not read: {listed(others)}.")
    remarks += [remark for sheet in sheets for remark in sheet.remarks]
    return Sheet(str(folder), whole, place, sheets[0].delimiter, tuple(remarks), sheets[0].headings)


def _flat(table: pa.Table) -> pa.Table:
    """The fields of an object become columns, such as `address.city`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def sheet_of(frame: Any) -> Sheet:
    """From a data frame, an Arrow table, a mapping of columns, or a list of rows as mappings."""
    try:
        if isinstance(frame, list):
            table = _table_of_rows([dict(row) for row in frame])
        elif isinstance(frame, Mapping) or hasattr(frame, "iloc"):
            columns = [_column(values) for _, values in frame.items()]
            table = pa.table(columns, [str(name) for name in frame])
        else:
            table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise BadInput(
            "This model takes a table with named columns, such as a DataFrame, "
            f"but the {type(frame).__name__} is none ({error})."
        ) from None
    return Sheet("The input", _flat(table))


def _table_of_rows(rows: list[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def _column(values: Any) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        # Mixed types are read as a CSV's would be.
        return pa.array([None if value is None else str(value) for value in values])
