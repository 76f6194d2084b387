"""Rows of a spreadsheet that are no examples: further headers, and totals."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.remarks import listed
from orchestrator.data.tables.sheets.numerals import NO_NUMBER, by_decimal_mark, plain_numbers
from orchestrator.data.tables.sheets.sheet import Sheet, folded

_TOTAL = re.compile(
    r"((grand|sub|overall)[ -]?)?(totals?|sum|average|avg|mean|gesamt\w*|summe"
    r"|totale|totaal|итого|всего|合计|总计|合計|합계)"
    r"( général| general| geral| result)?\W*(\(.*\))?"
)
_SAMPLE_ROWS = 1000
_MOST_IN_A_ROW = 3


def without_extra_rows(sheet: Sheet, tidy: bool = True) -> Sheet:
    """Unless `tidy`, only what no stored run of data.version=1 can have been trained on."""
    keep, found = np.ones(len(sheet), bool), {}
    if tidy:
        found["repeat the header"] = _repeated_headers(sheet)
        found["belong to the header"] = _further_headers(sheet)
    found["hold totals"] = _totals(sheet) if tidy else _plain_total(sheet)
    for what, rows in found.items():
        if rows:
            keep[rows] = False
            places = listed([sheet.place(row) for row in rows[:3]]) + ", ..." * (len(rows) > 3)
            remark = f"{sheet.source}: {len(rows):,} row(s) {what} and are left out ({places})."
            sheet = sheet.remarking(remark)
    return sheet.only(keep)


def _cells(sheet: Sheet, row: int) -> list[str]:
    return [folded(column[row].as_py() or "") for column in sheet.table.columns]


def _repeated_headers(sheet: Sheet) -> list[int]:
    """Files that were joined end to end keep theirs."""
    if len(header := [folded(name) for name in sheet.header]) < 2 or not header[-1]:
        return []
    same = pc.equal(sheet.table.columns[-1], sheet.table.column_names[-1])
    if not pc.any(same).as_py():
        return []
    rows = pc.indices_nonzero(same.fill_null(False).combine_chunks()).to_pylist()
    return [row for row in rows if _cells(sheet, row)[1:] == header[1:]]


def _further_headers(sheet: Sheet) -> list[int]:
    """Units or a survey's questions: words where numbers or a few categories follow."""
    rows: list[int] = []
    if len(sheet) < 10:
        return rows
    below = sheet.table.slice(_MOST_IN_A_ROW, _SAMPLE_ROWS)
    for row in range(_MOST_IN_A_ROW):
        cells, evidence = _cells(sheet, row), 0.0
        if any(re.fullmatch(r"\W*\d[\d\W]*", cell) for cell in cells):
            break
        for cell, column in zip(cells, below.columns, strict=True):
            others = [folded(text) for text in column.drop_null().to_pylist()]
            if not cell or cell in NO_NUMBER or not others:
                continue
            if cell in others or (cell[0].isdecimal() and others[0][:1].isdecimal()):
                return rows
            if all(re.fullmatch(r"\W*\d[\d\W]*", text) for text in others[:20]):
                evidence += 1
            elif len(set(others)) <= min(len(others) / 5, 12):
                evidence += 0.5
        if evidence < 1:
            break
        rows.append(row)
    return rows


def _plain_total(sheet: Sheet) -> list[int]:
    first, last = sheet.table.columns[0], len(sheet) - 1
    named = _cells(sheet, last)[0] in ("total", "total:", "totals", "grand total", "sum")
    return [last] if named and 0 < pc.index(first, first[last]).as_py() == last else []


def _totals(sheet: Sheet) -> list[int]:
    """At the end, a row that says so or that sums the rows above. Anywhere, a subtotal."""
    rows, first = [], sheet.table.columns[0]
    for row in range(len(sheet) - 1, max(len(sheet) - 1 - _MOST_IN_A_ROW, 0), -1):
        cells = _cells(sheet, row)
        position = next((n for n, cell in enumerate(cells) if cell), 0)
        column = sheet.table.columns[position]
        # A word that other rows have too is a category.
        named = _TOTAL.fullmatch(cells[position]) and pc.index(column, column[row]).as_py() == row
        if not (named and any(re.search(r"\d", cell) for cell in cells)) and not _sums(sheet, row):
            break
        rows.append(row)
    subtotals = pc.starts_with(first, "Subtotal").fill_null(False).combine_chunks()
    return sorted({*rows, *pc.indices_nonzero(subtotals).to_pylist()})


def _sums(sheet: Sheet, row: int) -> bool:
    """Whether the row has an empty cell, and its numbers are all the sums of their columns."""
    cells, matches = _cells(sheet, row), 0
    if all(cells) or row < 4:
        return False
    for cell, column in zip(cells, sheet.table.columns, strict=True):
        if not cell:
            continue
        texts = column.slice(0, row + 1)
        plain = plain_numbers(texts)
        readings = (
            [plain[0]]
            if plain
            else by_decimal_mark(
                pc.utf8_trim_whitespace(texts.cast(pa.large_string())).combine_chunks()
            ).values()
        )
        if not any(np.isclose(np.nansum(v[:-1]), v[-1], rtol=1e-4, atol=0) for v in readings):
            return False
        matches += any(np.count_nonzero(np.nan_to_num(v)) > 4 for v in readings)
    return matches > 0
