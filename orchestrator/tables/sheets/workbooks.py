"""Excel and OpenDocument workbooks. calamine reads the cells, which then go the way of a CSV's."""

import csv
import datetime
import io
import re
import zipfile
from dataclasses import replace
from typing import Any

from orchestrator.data import limits
from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput
from orchestrator.tables.sheets.delimited import HEADER_WITHIN, read_delimited
from orchestrator.tables.sheets.sheet import Sheet, Wanted, folded

OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_CORNER = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_SAVE_AS_CSV = "Save the table as CSV or Parquet."


def is_workbook(zipped: bytes) -> bool:
    names = zipfile.ZipFile(io.BytesIO(zipped)).namelist()
    return "[Content_Types].xml" in names or "mimetype" in names


def read_workbook(source: str, content: bytes, wanted: Wanted) -> Sheet:
    """The sheet that is named, or else the first with the most of the wanted columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    if not content.startswith(OLD_WORKBOOK):
        _require_within_limits(source, zipfile.ZipFile(io.BytesIO(content)))
    names, found = set(map(folded, wanted.names)), {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = book.sheet_names
        if wanted.sheet is not None:
            titles = [t for t in titles if folded(t) == folded(wanted.sheet)] or titles
            if len(titles) > 1 or (wanted.strict and folded(titles[0]) != folded(wanted.sheet)):
                raise BadInput(
                    f"data.sheet: {source} has no '{wanted.sheet}', only {listed(titles)}."
                )
        for title in titles:
            rows = book.get_sheet_by_name(title).to_python(nrows=HEADER_WITHIN)
            scores = [len(names & {folded(_written(cell)) for cell in row}) for row in rows]
            found[title] = max(scores, default=-1), len(rows) > 2
        best = max(found, key=found.__getitem__)
        rows = book.get_sheet_by_name(best).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise BadInput(
            f"{source} is cut, corrupt, locked or no workbook ({error}). {_SAVE_AS_CSV}"
        ) from None
    csv.writer(text := io.StringIO()).writerows(map(_written, row) for row in rows)
    content = text.getvalue().encode()
    source = f"{source}, sheet '{best}'" if len(book.sheet_names) > 1 else source
    sheet = read_delimited(
        source, content, replace(wanted, quotes=True, delimiter=","), lambda: content
    )
    if others := [title for title in found if title != best and found[title][1]]:
        return sheet.remarking(f"{source} is read. data.sheet chooses another: {listed(others)}.")
    return sheet


def _written(cell: Any) -> str:
    if isinstance(cell, float):  # Spreadsheets keep 15 digits, and no whole numbers as such.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e15 else repr(cell)
    if isinstance(cell, datetime.timedelta):
        return repr(cell.total_seconds())
    return str(cell)


def _require_within_limits(source: str, archive: zipfile.ZipFile) -> None:
    """From headers alone. calamine holds every cell up to a sheet's far corner, empty or not."""
    if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
        raise BadInput(
            f"{source} unpacks to more than the limit of {limits.MAX_WORKBOOK_BYTES >> 30} GiB. "
            + _SAVE_AS_CSV
        )
    for name in archive.namelist():
        with archive.open(name) as member:
            corner = _CORNER.search(member.read(1 << 14))
        if corner:
            width = sum((letter - 64) * 26**n for n, letter in enumerate(corner[1][::-1]))
            if width * int(corner[2]) > limits.MAX_WORKBOOK_CELLS:
                raise BadInput(
                    f"{source} has a sheet that reaches {(corner[1] + corner[2]).decode()}, past "
                    f"the limit of {limits.MAX_WORKBOOK_CELLS:,} cells. Delete the stray cells, or "
                    "save the table as CSV or Parquet."
                )
