"""Rows that sum up other rows: totals, subtotals, and the statistics below a table."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.tables.sheets.numerals import Floats, by_decimal_mark, plain_numbers
from orchestrator.tables.sheets.sheet import Sheet

_TOTAL = re.compile(
    r"((grand|sub|overall)[ -]?)?(totals?|sum|average|avg|mean|gesamt\w*|summe"
    r"|totale|totaal|итого|всего|合计|总计|合計|합계)"
    r"( général| general| geral| result)?\W*(\(.*\))?"
)
# Below a total, these are statistics too. Elsewhere, Max is a name.
_STATISTIC = re.compile(r"(count|min(imum)?|max(imum)?|median|std\.? ?(dev)?|stdev)\W*")
_MOST_AT_THE_END = 8
_MOST_SUBTOTALS = 10_000
_Test = Callable[[int], bool]


def first_rules_total(sheet: Sheet) -> list[int]:
    """The one that no stored run of data.version=1 can have been trained on."""
    first, last = sheet.table.columns[0], len(sheet) - 1
    named = sheet.folded_row(last)[0] in ("total", "total:", "totals", "grand total", "sum")
    return [last] if named and 0 < pc.index(first, first[last]).as_py() == last else []


def total_rows(sheet: Sheet, predicting: bool, by_name: bool) -> list[int]:
    """A word such as Average may be a category. Only data.version=2 goes `by_name` alone."""
    sums = _Sums(sheet)

    def is_confirmed(row: int) -> bool:
        return by_name or (not predicting and (_is_hollow(sheet, row) or sums.stands_out(row)))

    inside = _subtotals(sheet, sums, is_confirmed, by_name)
    return sorted({*inside, *_at_the_end(sheet, sums, inside, is_confirmed)})


def _is_hollow(sheet: Sheet, row: int) -> bool:
    """It has gaps, and no word besides its name."""
    cells = sheet.folded_row(row)
    return not all(cells) and sum(bool(c) and not re.search(r"\d", c) for c in cells) == 1


class _Sums:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._parsed: dict[int, list[Floats]] = {}

    def _columns_with_number(self, row: int) -> Iterator[list[Floats]]:
        """Each under every decimal mark that it may have. Columns of words are slow to parse."""
        for position, column in enumerate(self._sheet.table.columns):
            if position in self._parsed:
                yield self._parsed[position]
            elif np.isfinite(_readings(column.slice(row, 1))).any():
                yield self._parsed.setdefault(position, _readings(column))

    def share_matching(self, row: int, parts: slice, but: list[int], fewest: int = 1) -> float:
        """How many of the row's numbers are sums of those rows. One must have `fewest` terms."""
        verdicts, most_terms = [], 0
        for readings in self._columns_with_number(row):
            if readings := [values for values in readings if np.isfinite(values[row])]:
                totals = [np.nansum(v[parts]) - np.nansum(v[but]) for v in readings]
                own = [values[row] for values in readings]
                verdicts.append(np.isclose(totals, own, rtol=1e-4, atol=0).any())
                if verdicts[-1] and own[0]:
                    most_terms = max(most_terms, int((np.abs(readings[0][parts]) > 0).sum()))
        return float(np.mean(verdicts)) if most_terms >= fewest else 0

    def stands_out(self, row: int) -> bool:
        """Whether most of its numbers are the sum or the mean of those above, or far larger."""

        def fits(values: Floats) -> bool:
            if not len(above := values[:row][np.isfinite(values[:row])]):
                return False
            sums_up = np.isclose([above.sum(), above.mean()], values[row], rtol=0.01, atol=0).any()
            return bool(sums_up or abs(values[row]) > 2 * np.abs(above).max())

        verdicts = [
            any(map(fits, readings))
            for readings in self._columns_with_number(row)
            if any(np.isfinite(values[row]) for values in readings)
        ]
        return sum(verdicts) > len(verdicts) / 2


def _readings(column: pa.ChunkedArray) -> list[Floats]:
    if plain := plain_numbers(column):
        return [plain[0]]
    texts = pc.utf8_trim_whitespace(column.cast(pa.large_string())).combine_chunks()
    return list(by_decimal_mark(texts).values())


def _subtotals(sheet: Sheet, sums: _Sums, is_confirmed: _Test, by_name: bool) -> list[int]:
    """Rows such as "East Total", which sum the block above, the block below or all the rest."""
    first = sheet.table.columns[0]
    says_so = pc.or_(pc.match_substring(first, "otal"), pc.match_substring(first, "OTAL"))
    rows = pc.indices_nonzero(says_so.fill_null(False).combine_chunks()).to_pylist()
    named = [row for row in rows if first[row].as_py().startswith("Subtotal")]
    if len(rows) > min(len(sheet) / 2, _MOST_SUBTOTALS):
        return named if by_name else []

    def summing(fewest: int) -> Iterator[int]:
        for number, (before, row, after) in enumerate(
            zip([-1, *rows], rows, [*rows[1:], len(sheet)], strict=False)
        ):
            blocks = slice(before + 1, row), slice(row + 1, after)
            shares = [sums.share_matching(row, block, [], fewest) for block in blocks]
            if number in (0, len(rows) - 1):
                shares.append(sums.share_matching(row, slice(None), rows, fewest))
            if max(shares) > 0.5:
                yield row

    found = list(summing(1))
    if not by_name and len(found) <= len(rows) / 2:
        # The word is a category here, whose rows match a short block by chance.
        found = list(summing(4))
        named = named if len({*named, *found}) == len(rows) else []
    return sorted({*found, *filter(is_confirmed, named)})


def _at_the_end(sheet: Sheet, sums: _Sums, subtotals: list[int], is_confirmed: _Test) -> list[int]:
    """Rows that say what they are, or that have an empty cell and sum the rows above."""
    rows: list[int] = []
    statistics: list[int] = []
    for row in range(len(sheet) - 1, max(len(sheet) - 1 - _MOST_AT_THE_END, 0), -1):
        cells = sheet.folded_row(row)
        position = next((n for n, cell in enumerate(cells) if cell), 0)
        column, word = sheet.table.columns[position], cells[position]
        is_total, is_statistic = _TOTAL.fullmatch(word), _STATISTIC.fullmatch(word)
        # A word that other rows have too is a category.
        named = (is_total or is_statistic) and pc.index(column, column[row]).as_py() == row
        named = named and any(re.search(r"\d", cell) for cell in cells)
        if named and is_statistic:
            statistics.append(row)
        elif (
            row in subtotals
            or (named and is_confirmed(row))
            or _is_sum(sheet, sums, row, subtotals)
        ):
            rows += [*statistics, row]
        else:
            break
    return rows


def _is_sum(sheet: Sheet, sums: _Sums, row: int, subtotals: list[int]) -> bool:
    cells = sheet.folded_row(row)
    words = [cell for cell in cells if cell and not re.search(r"\d", cell)]
    if not all(map(_TOTAL.fullmatch, words)) or (all(cells) and not words):
        return False
    above = [other for other in subtotals if other < row]
    return sums.share_matching(row, slice(row), above, fewest=4) == 1
