"""CSV and TSV: finds the delimiter and the header, and reads every cell as text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.data.plain_text import DELIMITERS, delimiter_of
from orchestrator.data.tables.sheets.sheet import Sheet, folded
from orchestrator.errors import BadInput

_SAMPLE_ROWS = 100
_TOTALS = ("total", "total:", "totals", "grand total", "sum")
_LONGEST_ROW_BYTES = 1 << 24


@dataclass(frozen=True)
class _Text:
    """pyarrow reads the body. Python's reader serves the first rows, and knows line numbers."""

    path: Path
    content: bytes
    delimiter: str
    header: Sequence[str] = ()
    header_end: int = 0

    def records(self) -> Iterator[tuple[int, int, list[str]]]:
        """The first line, the last line and the cells of each row below the header."""
        reader = csv.reader(_lines(self.content), delimiter=self.delimiter, skipinitialspace=True)
        end = 0
        try:
            for cells in reader:
                start, end = end + 1, reader.line_num
                if start > self.header_end and any(cell.strip() for cell in cells):
                    yield start, end, cells
        except csv.Error:
            raise self.open_quote(f"line {end + 1}") from None

    def line_of(self, row: int) -> str:
        return f"line {next(itertools.islice(self.records(), row, None), ('?',))[0]}"

    def open_quote(self, place: str) -> BadInput:
        return BadInput(f'{self.path}, {place}: a quote (") is never closed. Close or remove it.')

    def body(self) -> pa.Buffer:
        if f'{self.delimiter} "'.encode() in self.content:
            # To pyarrow, a quote after a space is part of the cell.
            writer = csv.writer(rewritten := io.StringIO(), delimiter=self.delimiter)
            writer.writerows(cells for _, _, cells in self.records())
            return pa.py_buffer(rewritten.getvalue().encode())
        above = itertools.islice(_lines(self.content), self.header_end)
        return pa.py_buffer(self.content).slice(len("".join(above).encode()))


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def read_delimited(path: Path, content: bytes, expected: Sequence[str]) -> Sheet:
    """The header is the row that has the most of the `expected` column names."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW_BYTES))
    text = _as_wide_as_its_rows(_with_header(path, content, expected))
    names = [str(position) for position in range(len(text.header))]
    try:
        table = pyarrow.csv.read_csv(
            text.body(),
            # pyarrow's threads would call the handler below, and can then hang the exit.
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=_LONGEST_ROW_BYTES, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=text.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error"
                    if row.text.replace(text.delimiter, "").replace('""', "").strip()
                    else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        raise _uneven(text, error) from None
    table = _without_blank_rows(table).rename_columns(text.header)
    sheet = Sheet(str(path), table, text.line_of, text.delimiter)
    _check_last_row(text, table)
    return sheet


def _check_last_row(text: _Text, table: pa.Table) -> None:
    first, last = table.columns[0], table.columns[-1]
    # A quote left open in the last column takes in the rest of the file, and no row is uneven.
    if "\n" in last[-1].as_py().strip() and not text.content.rstrip().endswith(b'"'):
        raise text.open_quote(text.line_of(len(table) - 1))
    if (
        folded(first[-1].as_py()) in _TOTALS
        and 0 < pc.index(first, first[-1]).as_py() == len(first) - 1
    ):
        raise BadInput(
            f"{text.path}, {text.line_of(len(table) - 1)} is a row of totals. Remove it."
        )


def _with_header(path: Path, content: bytes, expected: Sequence[str]) -> _Text:
    text = _Text(path, content, delimiter_of(_lines_from_header(content, expected)))
    rows = list(itertools.islice(text.records(), _SAMPLE_ROWS))
    if not rows:
        raise BadInput(f"{path} is empty.")
    wanted, widths = set(map(folded, expected)), Counter(len(cells) for _, _, cells in rows)

    def likeness(cells: list[str]) -> tuple[int, bool, int]:
        named = [folded(cell) for cell in cells if cell.strip()]
        # A title leaves most of its row empty, or has another width than the rows below.
        alike = widths[len(cells)] * (len(cells) > 1)
        return len(wanted.intersection(named)), len(named) > len(cells) / 2 and alike > 0, alike

    _, end, header = max(rows, key=lambda row: likeness(row[2]))
    return replace(text, header=header, header_end=end)


def _lines_from_header(content: bytes, expected: Sequence[str]) -> list[str]:
    """A title above the header would mislead the search for the delimiter."""

    def words(line: str) -> set[str]:
        return set(map(folded, re.split(f'["{DELIMITERS}]', line))) - {""}

    lines = list(itertools.islice(_lines(content), _SAMPLE_ROWS))
    wanted = words(",".join(expected))
    scores = [(len(wanted & found), min(len(found), 3)) for found in map(words, lines)]
    return lines[scores.index(max(scores)) :] if lines else [""]


def _as_wide_as_its_rows(text: _Text) -> _Text:
    """Some programs end every row with a delimiter, but not the header, or the other way round."""
    rows = [cells for _, _, cells in itertools.islice(text.records(), _SAMPLE_ROWS)]
    if not rows:
        raise BadInput(f"{text.path} has no rows of data.")
    width = len(rows[0])
    shared = min(width, len(text.header))
    surplus = "".join(cell for cells in (text.header, *rows) for cell in cells[shared:])
    if surplus.strip() or any(len(cells) != width for cells in rows):
        return text
    return replace(text, header=[*text.header[:shared], *[""] * (width - shared)])


def _uneven(text: _Text, error: Exception) -> BadInput:
    for start, end, cells in text.records():
        if len(cells) != len(text.header):
            cause = "Is a quote left open?" if end > start else "Correct or remove that line."
            return BadInput(
                f"{text.path}, line {start}: there are {len(cells)} cell(s), but the header on "
                f"line {text.header_end} has {len(text.header)}. {cause} A cell that holds "
                f"{text.delimiter!r} needs quotes around it."
            )
    return BadInput(f"{text.path} cannot be read as a table ({str(error)[:200]}).")


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank = np.ones(len(table), bool)
    for column in table.columns:
        blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        if not blank.any():
            return table
    return table.filter(~blank)
