"""CSV and TSV: finds the header and the end of the table, and reads every cell as text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from orchestrator.data.plain_text import DELIMITERS, delimiter_of
from orchestrator.errors import BadInput
from orchestrator.tables.sheets.sheet import EmptyTable, Sheet, Wanted, folded

HEADER_WITHIN = 100
_LONGEST_ROW_BYTES = 1 << 24
_BLOCK_BYTES = 1 << 21
_FOOTER_BYTES = 1 << 14
_NOTE = re.compile(
    r"[#*†©(]|(sources?|notes?|quelle|fuente|fonte|exported|generated|created|printed|updated"
    r"|last updated|copyright|end of|page \d)\b|\d+ (rows|records)\b",
    re.IGNORECASE,
)
_AS_TEXT = "If quotes are plain text in this file, set data.quotes=false."


@dataclass(frozen=True)
class _Text:
    """pyarrow reads the body. Python's reader serves the first rows, and knows line numbers."""

    source: str
    content: bytes
    delimiter: str
    quotes: bool = True
    header: Sequence[str] = ()
    header_end: int = 0

    def records(self, blank_too: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """The first line, the last line and the cells of each row below the header."""
        reader, end = self.reader(_lines(self.content)), 0
        try:
            for cells in reader:
                start, end = end + 1, reader.line_num
                gaps = blank_too and len(cells) == len(self.header) > 1
                if start > self.header_end and (gaps or any(cell.strip() for cell in cells)):
                    yield start, end, cells
        except csv.Error:
            raise self.open_quote(f"line {end + 1}") from None

    def reader(self, lines: Iterator[str]) -> "csv._reader":  # type: ignore[name-defined]
        if self.delimiter == " ":
            lines = (line.strip() + "\n" for line in lines)
        quoting = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]

    def line_of(self, row: int) -> str:
        return f"line {next(itertools.islice(self.records(), row, None), ('?',))[0]}"

    def open_quote(self, place: str) -> BadInput:
        return BadInput(
            f'{self.source}, {place}: a quote (") is never closed. Close or remove it. {_AS_TEXT}'
        )

    def body(self, end: int) -> pa.Buffer:
        """The rows between the header and the byte `end`."""
        # To pyarrow, a quote after a space is part of the cell.
        spaced = self.quotes and self.content.find(f'{self.delimiter} "'.encode(), 0, 1 << 20) >= 0
        if spaced or self.delimiter == " ":
            return self.rewritten(end)
        above = itertools.islice(_lines(self.content), self.header_end)
        return pa.py_buffer(self.content)[len("".join(above).encode()) : end]

    def rewritten(self, end: int) -> pa.Buffer:
        writer = csv.writer(text := io.StringIO(), delimiter=self.delimiter)
        rows = replace(self, content=self.content[:end]).records(blank_too=True)
        writer.writerows(cells for _, _, cells in rows)
        return pa.py_buffer(text.getvalue().encode())


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def read_delimited(source: str, content: bytes, wanted: Wanted, load: Callable[[], bytes]) -> Sheet:
    """`load` gives the content again, for a message that needs the number of a line."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW_BYTES))
    delimiter = wanted.delimiter or _delimiter(content, wanted.names)
    text = _Text(source, content, delimiter, quotes=wanted.quotes is not False)
    try:
        return _read(text, wanted, load)
    except BadInput as refusal:
        # Many programs write tabs and no quoting, so that a cell may begin with a quote.
        if delimiter != "\t" or wanted.quotes is not None or b'"' not in content:
            raise
        try:
            sheet = _read(replace(text, quotes=False), wanted, load)
        except BadInput:
            raise refusal from None
        return sheet.remarking(f"{source}: each line is a row, and quotes are read as plain text.")


def _read(text: _Text, wanted: Wanted, load: Callable[[], bytes]) -> Sheet:
    text = _as_wide_as_its_rows(_with_header(text, wanted))
    end, notes = _footer(text, wanted.predicting) if wanted.tidy else (len(text.content), [])
    records = _parse(text, end)
    filled = ~_blank_rows(records)
    # A row of gaps is owed a prediction too.
    whole = wanted.predicting or filled.all()
    table = (records if whole else records.filter(filled)).rename_columns(text.header)
    hollow = replace(text, content=b"")

    def place(row: int) -> str:
        return replace(hollow, content=load()).line_of(int(filled[:row].sum()) if whole else row)

    sheet = Sheet(text.source, table, place, text.delimiter)
    if text.quotes and b'"' in text.content:
        # A quote left open in the last column takes in the rest of the file, and no row is uneven.
        last = (table.columns[-1][-1].as_py() or "").strip()
        if "\n" in last and not text.content[max(end - 999, 0) : end].rstrip().endswith(b'"'):
            raise text.open_quote(text.line_of(len(table) - 1))
        if wanted.tidy and wanted.quotes is None:
            _refuse_swallowed_rows(text, table)
    if notes:
        return sheet.remarking(
            f"{text.source}: {len(notes)} line(s) below the table are passed over as notes, from "
            f"{notes[-1][:60]!r}."
        )
    return sheet


def _parse(text: _Text, end: int) -> pa.Table:
    """Empty cells are null."""
    names = [str(position) for position in range(len(text.header))]

    def parse(body: pa.Buffer, careful: bool) -> pa.Table:
        def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
            blank = not row.text.replace(text.delimiter, "").replace('""', "").strip()
            return "skip" if blank else "error"

        return pyarrow.csv.read_csv(
            body,
            # pyarrow's threads would call the handler, and can then hang the exit.
            pyarrow.csv.ReadOptions(
                column_names=names,
                block_size=_LONGEST_ROW_BYTES if careful else _BLOCK_BYTES,
                use_threads=not careful,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=text.delimiter,
                quote_char=text.quotes and '"',
                newlines_in_values=careful or b'"' in text.content,
                invalid_row_handler=skip_if_blank if careful else None,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    if not (body := text.body(end)).size:
        raise EmptyTable.at(text.source)
    try:
        return parse(body, careful=False)
    except pa.ArrowInvalid:  # A very long row, a blank one of another width, or a fault.
        spaced = text.quotes and f'{text.delimiter} "'.encode() in text.content
    try:
        return parse(text.rewritten(end) if spaced else body, careful=True)
    except pa.ArrowInvalid as error:
        raise _uneven(text, error) from None


def _refuse_swallowed_rows(text: _Text, table: pa.Table) -> None:
    """Two stray quotes make one cell of the rows between them, and leave no row uneven."""
    width, suspects, innocent = len(text.header), [], 0
    for position, column in enumerate(table.columns):
        if not any(_has_line_end(chunk) for chunk in column.chunks):
            continue
        broken = pc.match_substring_regex(column, r"[\r\n]").fill_null(False).combine_chunks()
        rows = pc.indices_nonzero(broken).to_pylist()
        for row, cell in zip(rows, column.filter(broken).to_pylist(), strict=True):
            found = [line.count(text.delimiter) for line in re.split(r"\r\n?|\n", cell)]
            found[0] += position
            found[-1] += width - 1 - position
            if set(found[1:-1]) <= {width - 1} and min(found) >= width - 1 > 0:
                suspects.append((len(found), row))
            else:
                innocent += 1
    # A file that has other cells of several lines was written with quoting, so it takes more.
    fewest = 2 if text.delimiter == "\t" else 10 if innocent else 2 if width > 2 else 3
    if suspects := sorted((row, lines) for lines, row in suspects if lines >= fewest):
        row, lines = suspects[0]
        raise BadInput(
            f'{text.source}, {text.line_of(row)}: a quote (") makes one cell of {lines} lines that '
            f"each look like a row. {_AS_TEXT} If that cell is meant, set data.quotes=true."
        )


def _has_line_end(chunk: pa.Array) -> bool:
    content = chunk.buffers()[2]
    return content is not None and any(end in content.to_pybytes() for end in (b"\n", b"\r"))


def _delimiter(content: bytes, expected: Sequence[str]) -> str:
    """Sought from the header down, since a title would mislead, among marks that show its names.

    `csv.Sniffer` alone found none in 109 of 216 tables with prose, a title or a note.
    """
    lines, wanted = (
        list(itertools.islice(_lines(content), HEADER_WITHIN)) or [""],
        set(map(folded, expected)),
    )

    def named(line: str, mark: str) -> tuple[int, int]:
        cells = {folded(cell.strip(' "\r\n')) for cell in line[: 1 << 20].split(mark)} - {""}
        return len(wanted & cells), min(len(cells), 3) if mark != " " else 0

    # R's write.table sets cells apart by spaces, which count only where nothing else shows a name.
    scores = [{mark: named(line, mark) for mark in f"{DELIMITERS} "} for line in lines]
    best = [max(score[mark] for mark in DELIMITERS) for score in scores]
    if wanted and not max(best)[0]:
        first = next((line for line in lines if line.strip() and line[0] != "#"), "")
        if named(first, " ")[0] and not any(mark in first for mark in DELIMITERS):
            return " "
    start = best.index(max(best))
    among = "".join(mark for mark in DELIMITERS if scores[start][mark][0] == best[start][0])
    return delimiter_of(
        lines[start:], among if any(m in lines[start] for m in among) else DELIMITERS
    )


def _with_header(text: _Text, wanted: Wanted) -> _Text:
    """The header is the row that has the most of the wanted names."""
    rows = list(itertools.islice(text.records(), HEADER_WITHIN))
    if not rows:
        raise EmptyTable(f"{text.source} is empty.")
    names, widths = set(map(folded, wanted.names)), Counter(len(cells) for _, _, cells in rows)

    def likeness(cells: list[str]) -> tuple[int, bool, int]:
        named = [folded(cell.strip('"')) for cell in cells if cell.strip()]
        # A title leaves most of its row empty, or has another width than the rows below.
        alike = widths[len(cells)] * (len(cells) > 1)
        return len(names.intersection(named)), len(named) > len(cells) / 2 and alike > 0, alike

    _, end, header = max(rows, key=lambda row: likeness(row[2]))
    if wanted.columns and not likeness(header)[0]:
        # A file to predict from lacks the label.
        given = [name for name in wanted.columns if folded(name) in names]
        fitting = given if len(given) == len(header) else wanted.columns
        if len(fitting) != len(header):
            raise BadInput(
                f"data.columns: it has {len(fitting)} names, but the rows of {text.source} have "
                f"{len(header)} cells."
            )
        return replace(text, header=fitting)
    header = header if text.quotes else [name.strip('"') for name in header]
    return replace(text, header=header, header_end=end)


def _as_wide_as_its_rows(text: _Text) -> _Text:
    """Some programs end every row with a delimiter, but not the header, or the other way round."""
    rows = [cells for _, _, cells in itertools.islice(text.records(), HEADER_WITHIN)]
    if not rows:
        raise EmptyTable.at(text.source)
    width = len(rows[0])
    # Notes below a short table are narrower.
    rows = list(itertools.takewhile(lambda cells: len(cells) == width, rows))
    shared = min(width, len(text.header))
    surplus = "".join(cell for cells in (text.header, *rows) for cell in cells[shared:])
    if not surplus.strip():
        return replace(text, header=[*text.header[:shared], *[""] * (width - shared)])
    # R's header has no cell above the row names, which all differ and are quoted or count.
    line = next(itertools.islice(_lines(text.content), next(text.records())[0] - 1, None))
    named_rows = line[0] == '"' or rows[0][0] == "1" or text.delimiter in " \t"
    if width == len(text.header) + 1 and len({r[0] for r in rows}) == len(rows) > 1 and named_rows:
        return replace(text, header=["", *text.header])
    return text


def _footer(text: _Text, predicting: bool) -> tuple[int, list[str]]:
    """The byte at which the table ends, and the notes below it from the last one up."""
    content, width = text.content, len(text.header)
    lines = content[-_FOOTER_BYTES:].splitlines(keepends=True)[1:]
    first = next(text.records())[2]
    counted = bool(re.fullmatch(r"[\d\W]+", first[0]))
    # Each note's start, its text, and whether it could not be a row.
    found: list[tuple[int, str, bool]] = []
    at = len(content)
    for raw in reversed(lines if width > 1 else []):
        at -= len(raw)
        cells = [cell.strip() for cell in next(text.reader(iter([raw.decode()])), [])]
        if not any(cells):
            found = [(start, note, True) for start, note, _ in found]
            continue
        worded = bool(re.search(r"[^\W\d_]{2}", cells[0]))
        marked = bool(_NOTE.match(cells[0]))
        alone = worded and not any(cells[1:]) and sum(map(bool, first)) > 1
        # A text whose label is still to be predicted looks the same.
        alone &= not predicting or len(cells) != width or counted
        # An odd quote ends a cell of several lines.
        if (text.quotes and raw.count(b'"') % 2) or not (alone or (marked and len(cells) != width)):
            break
        sure = marked or counted or len(cells) == 1 or ": " in cells[0]
        found.append((at, text.delimiter.join(filter(None, cells)), sure))
    while found and not found[-1][2]:
        found.pop()
    return found[-1][0] if found else len(content), [note for _, note, _ in found]


def _uneven(text: _Text, error: Exception) -> BadInput:
    wrong = (row for row in text.records() if len(row[2]) != len(text.header))
    if not (found := list(itertools.islice(wrong, 6))):
        return BadInput(f"{text.source} cannot be read as a table ({str(error)[:200]}).")
    (start, end, cells), *others = found
    cause = f"Is a quote left open? {_AS_TEXT}" if end > start else "Correct or remove that line."
    lines = ", ".join(str(row[0]) for row in others)
    more = f" The next such lines are {lines}." if others else ""
    return BadInput(
        f"{text.source}, line {start}: there are {len(cells)} cell(s), but the header on "
        f"line {text.header_end} has {len(text.header)}. {cause} A cell that holds "
        f"{text.delimiter!r} needs quotes around it, unless data.delimiter names another "
        f"mark.{more}"
    )


def _blank_rows(table: pa.Table) -> NDArray[np.bool_]:
    blank = np.ones(len(table), bool)
    for column in table.columns:
        blank &= pc.utf8_is_space(column).fill_null(True).to_numpy()
        if not blank.any():
            break
    return blank
