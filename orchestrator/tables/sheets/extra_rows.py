"""Rows of a spreadsheet that are no examples: further headers, and totals."""

import re

import numpy as np
import pyarrow.compute as pc

from orchestrator.data.remarks import listed
from orchestrator.tables.sheets.numerals import NO_NUMBER
from orchestrator.tables.sheets.sheet import Sheet, folded
from orchestrator.tables.sheets.totals import first_rules_total, total_rows

_SAMPLE_ROWS = 1000
_MOST_IN_A_ROW = 3


def without_extra_rows(sheet: Sheet, tidy: bool, predicting: bool) -> Sheet:
    """Unless `tidy`, only what no stored run of data.version=1 can have been trained on."""
    keep, found = np.ones(len(sheet), bool), {}
    if tidy:
        found["repeat the header"] = _repeated_headers(sheet)
        found["belong to the header"] = _further_headers(sheet)
    found["hold totals"] = total_rows(sheet, predicting) if tidy else first_rules_total(sheet)
    for what, rows in found.items():
        if rows:
            keep[rows] = False
            places = listed([sheet.place(row) for row in rows[:3]]) + ", ..." * (len(rows) > 3)
            remark = f"{sheet.source}: {len(rows):,} row(s) {what} and are left out ({places})."
            sheet = sheet.remarking(remark)
    return sheet.only(keep)


def _repeated_headers(sheet: Sheet) -> list[int]:
    """Files that were joined end to end keep theirs."""
    if len(header := [folded(name) for name in sheet.header]) < 2 or not header[-1]:
        return []
    same = pc.equal(sheet.table.columns[-1], sheet.table.column_names[-1])
    if not pc.any(same).as_py():
        return []
    rows = pc.indices_nonzero(same.fill_null(False).combine_chunks()).to_pylist()
    return [row for row in rows if sheet.folded_row(row)[1:] == header[1:]]


def _further_headers(sheet: Sheet) -> list[int]:
    """Units or a survey's questions: words where numbers or a few categories follow."""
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
            elif len(set(others)) <= min(len(others) / 5, 12):
                evidence += 0.5
        if evidence < 1:
            break
        rows.append(row)
    return rows
