"""Rows of a spreadsheet that are no examples: further headers, and totals."""

import re
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pyarrow.compute as pc

from orchestrator.data.remarks import listed
from orchestrator.tables.sheets.numerals import NO_NUMBER
from orchestrator.tables.sheets.sheet import Sheet, Wanted, folded
from orchestrator.tables.sheets.totals import first_rules_total, total_rows

_SAMPLE_ROWS = 1000
_MOST_IN_A_ROW = 3


def without_extra_rows(sheet: Sheet, wanted: Wanted) -> Sheet:
    """A stored run keeps the rows that its `data.version` gave it, except to predict from."""
    keep, found = np.ones(len(sheet), bool), {}
    loosely = wanted.version < 3 and not wanted.predicting
    if wanted.tidy:
        found["repeat the header"] = _repeated_headers(sheet, loosely)
        found["belong to the header"] = above = _second_headers(sheet, wanted, loosely)
        headings = {cell for row in above for cell in sheet.folded_row(row) if cell}
        sheet = replace(sheet, headings=tuple(sorted(headings)))
        found["hold totals"] = total_rows(sheet, wanted.predicting, loosely)
    else:
        found["hold totals"] = first_rules_total(sheet)
    for what, rows in found.items():
        if rows:
            keep[rows] = False
            places = listed([sheet.place(row) for row in rows[:3]])
            places += ", ..." if len(rows) > 3 else ""
            remark = f"{sheet.source}: {len(rows):,} row(s) {what} and are left out ({places})."
            sheet = sheet.remarking(remark)
    # Empty rows are kept only to predict from, and those at the end are a spreadsheet's padding.
    for row in range(len(sheet) - 1, -1, -1):
        if keep[row] and any(sheet.folded_row(row)):
            break
        keep[row] = False
    return sheet.only(keep)


def _repeated_headers(sheet: Sheet, whatever_the_first_cell: bool) -> list[int]:
    """Files that were joined end to end keep theirs."""
    if len(header := [folded(name) for name in sheet.header]) < 2 or not header[-1]:
        return []
    same = pc.equal(sheet.table.columns[-1], sheet.table.column_names[-1])
    if not pc.any(same).as_py():
        return []
    rows = pc.indices_nonzero(same.fill_null(False).combine_chunks()).to_pylist()

    def repeats(cells: list[str]) -> bool:
        first = cells[0].removeprefix("\ufeff").strip('"')
        return cells[1:] == header[1:] and (whatever_the_first_cell or first == header[0])

    return [row for row in rows if repeats(sheet.folded_row(row))]


def _second_headers(sheet: Sheet, wanted: Wanted, loosely: bool) -> list[int]:
    if wanted.version < 3 or (wanted.headings is None and not wanted.predicting):
        return _words_above_numbers(sheet, or_categories=loosely)
    known = set(wanted.headings or ())

    def is_known(row: int) -> bool:
        return bool(cells := set(sheet.folded_row(row)) - {""}) and cells <= known

    return list(takewhile(is_known, range(min(_MOST_IN_A_ROW, len(sheet)))))


def _words_above_numbers(sheet: Sheet, or_categories: bool) -> list[int]:
    """Units or a survey's questions."""
    rows: list[int] = []
    if len(sheet) < 10:
        return rows
    below = sheet.table.slice(_MOST_IN_A_ROW, _SAMPLE_ROWS)
    for row in range(_MOST_IN_A_ROW):
        cells, evidence = sheet.folded_row(row), 0.0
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
            elif or_categories and len(set(others)) <= min(len(others) / 5, 12):
                evidence += 0.5
        if evidence < 1:
            break
        rows.append(row)
    return rows
