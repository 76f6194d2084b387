"""CSV and MultiSlot text to examples, a block of lines at a time."""

import hashlib
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from orchestrator.clicks.data.layout import Layout, cells_of
from orchestrator.clicks.data.lines import Blame, Lines, read_lines
from orchestrator.clicks.id_index import Ids, Rows
from orchestrator.clicks.sparse_table import Floats
from orchestrator.data.hashing import mix

_MISSING = ("", "na", "n/a", "nan", "null", "none", "\\n")
_MOST_IN_A_SLOT = np.iinfo(np.uint16).max


class Examples(NamedTuple):
    """`ids` and `sizes` are as in `SlotInputs`. A missing float is NaN."""

    ids: Ids
    sizes: NDArray[np.uint16]
    floats: Floats
    labels: NDArray[np.uint8]


def parse(path: Path, layout: Layout, labelled: bool = True) -> Iterator[Examples]:
    """Unless `labelled`, the label's column may be absent and the labels are zeros."""
    blocks = read_lines(path, layout.encoding)
    first = next(blocks)
    names, has_header = layout.columns_of(first, labelled)
    delimiter = first.delimiter
    for lines in chain([first.without_first() if has_header else first], blocks):
        if not lines.texts:
            continue
        if layout.format == "csv":
            yield _from_csv(lines, _csv_columns(lines, names, delimiter), layout, labelled)
        else:
            yield _from_multislot(lines, names, layout, labelled)


def spans(starts: Rows, sizes: Rows) -> Rows:
    """The ranges start, start + 1, ... of these sizes, one after another."""
    shifts: Rows = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return shifts + np.arange(len(shifts))


def _csv_columns(lines: Lines, names: list[str], delimiter: str) -> dict[str, Any]:
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    content, numbered = "".join(lines.texts).encode(), list(map(str, range(len(names))))
    try:
        table = csv.read_csv(
            io.BytesIO(content),
            csv.ReadOptions(column_names=numbered, use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(delimiter=delimiter, quote_char=delimiter != "\t" and '"'),
            csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )
    except pa.ArrowInvalid:
        table = None
    # A quote that is left open swallows the ends of lines.
    if table is None or len(table) != len(lines.texts) or "\n" in table[-1][-1].as_py():
        _report_ragged_line(lines, names, delimiter)
    columns = (pc.utf8_trim(column.combine_chunks(), ' \xa0"') for column in table.columns)
    return dict(zip(names, columns, strict=True))


def _report_ragged_line(lines: Lines, names: list[str], delimiter: str) -> NoReturn:
    for row in range(len(lines.texts)):
        cells = cells_of(lines, row, delimiter)
        if "\n" in cells[-1]:
            lines.fail(row, names[: len(cells)][-1], "the quote is not closed on this line.")
        if len(cells) != len(names):
            slot = names[: len(cells) + 1][-1]
            lines.fail(row, slot, f"the line has {len(cells)} cells, but {len(names)} are needed.")
    lines.fail(0, None, "the lines from here on cannot be read as CSV. Check their quotes.")


def _from_csv(lines: Lines, columns: dict[str, Any], layout: Layout, labelled: bool) -> Examples:
    count = len(lines.texts)
    labels = np.zeros(count, np.uint8)
    if labelled:
        labels = _as_labels(columns[layout.label], lines.blame(layout.label))
    ids = np.empty((count, len(layout.slots)), np.uint64)
    for position, name in enumerate(layout.slots):
        cells = columns[name]
        codes = _buckets(cells, lines.blame(name)) if name in layout.counts else _text_codes(cells)
        digest = hashlib.sha256(name.casefold().encode()).digest()
        ids[:, position] = mix(codes + np.uint64(int.from_bytes(digest[:8], "little")))
    floats = np.empty((count, len(layout.floats)), np.float32)
    for position, name in enumerate(layout.floats):
        floats[:, position] = _as_numbers(columns[name], lines.blame(name))
    return Examples(np.maximum(ids, 1).ravel(), np.ones(ids.shape, np.uint16), floats, labels)


def _text_codes(cells: Any) -> Ids:
    """The sum of a hash of each byte with its position. Checkpoints depend on it."""
    import pyarrow.compute as pc

    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    if not pc.all(pc.string_is_ascii(distinct)).as_py():
        distinct = pc.utf8_normalize(distinct, "NFD")
    if pc.any(pc.ends_with(distinct, ".0")).as_py():
        # pandas writes 7 as 7.0 in a column that has empty cells.
        distinct = pc.replace_substring_regex(distinct, r"^(-?\d+)\.0$", r"\1")
    _, offsets, content = distinct.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(distinct) + 1).astype(np.intp)
    positions = spans(np.ones(len(bounds) - 1, np.intp), np.diff(bounds))
    terms = positions << 8 | np.frombuffer(content, np.uint8, len(positions))
    totals = np.cumulative_sum(mix(terms.astype(np.uint64)), include_initial=True)
    return np.diff(totals[bounds]).take(np.asarray(encoded.indices))


def _buckets(cells: Any, blame: Blame) -> Ids:
    """Beyond 2, a count n becomes 2 + floor(ln(n)^2), with its sign. Checkpoints depend on it."""
    numbers = _as_numbers(cells, blame)
    _require(~(numbers % 1 > 0), cells, "a whole number (or list it in data.floats)", blame)
    size = np.abs(numbers)
    buckets = np.where(size > 2, 2 + np.floor(np.log(np.maximum(size, 1)) ** 2), size)
    signed = np.nan_to_num(np.copysign(buckets, numbers), nan=1 << 32)
    return signed.astype(np.int64).view(np.uint64)


def _from_multislot(lines: Lines, names: list[str], layout: Layout, labelled: bool) -> Examples:
    words, starts, sizes = _multislot_words(lines, names)

    def values_of(slots: list[str]) -> tuple[Any, Rows, Blame]:
        positions = [names.index(name) for name in slots]
        counts = sizes[:, positions].ravel()

        def blame(position: int, problem: str) -> NoReturn:
            row, slot = divmod(int(counts.cumsum().searchsorted(position, "right")), len(slots))
            lines.fail(row, slots[slot], problem)

        return words.take(spans(starts[:, positions].ravel(), counts)), counts, blame

    for name, width in (layout.floats | ({layout.label: 1} if labelled else {})).items():
        found = sizes[:, names.index(name)]
        if (odd := np.flatnonzero(found != width)).size:
            lines.fail(odd[0], name, f"it has {found[odd[0]]} values, but {width} are needed.")
    count = len(lines.texts)
    labels = np.zeros(count, np.uint8)
    if labelled:
        cells, _, blame = values_of([layout.label])
        labels = _as_labels(cells, blame)
    cells, _, blame = values_of(list(layout.floats))
    floats = _as_numbers(cells, blame).astype(np.float32).reshape(count, len(cells) // count)
    cells, counts, blame = values_of(layout.slots)
    wanted = "an id from 0 to 2^64 - 1 (or list the slot in data.floats)"
    ids = _converted(cells, "uint64", wanted, blame)
    return Examples(ids, counts.astype(np.uint16).reshape(count, -1), floats, labels)


def _multislot_words(lines: Lines, names: list[str]) -> tuple[Any, Rows, Rows]:
    """All the words; and for each line and slot, where its values start and how many there are."""
    import pyarrow as pa
    import pyarrow.compute as pc

    split = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pa.array(lines.texts)))
    words, bounds = split.values, np.asarray(split.offsets).astype(np.intp)
    at, ends = bounds[:-1], bounds[1:]
    starts, sizes = np.empty((2, len(at), len(names)), np.intp)
    for position, name in enumerate(names):
        blame = lines.blame(name)
        if (at >= ends).any():
            blame(int((at >= ends).argmax()), "the line ends before this slot.")
        cells, wanted = words.take(at), f"a count from 1 to {_MOST_IN_A_SLOT}"
        counts = _converted(cells, "uint16", wanted, blame)
        _require(counts > 0, cells, f"{wanted} (an empty slot is written '1 0')", blame)
        starts[:, position], sizes[:, position] = at + 1, counts
        at = at + 1 + counts
        if (at > ends).any():
            row = int((at > ends).argmax())
            blame(row, f"the line ends before the slot's {counts[row]} value(s) do.")
    if (at < ends).any():
        lines.fail(int((at < ends).argmax()), names[-1], "the line goes on after this last slot.")
    return words, starts, sizes


def _require(valid: NDArray[np.bool_], cells: Any, wanted: str, blame: Blame) -> None:
    if not valid.all():
        _refuse(cells, int(valid.argmin()), wanted, blame)


def _refuse(cells: Any, position: int, wanted: str, blame: Blame) -> NoReturn:
    blame(position, f"found {cells[position].as_py()[:40]!r}, but {wanted} is needed.")


def _converted(cells: Any, dtype: str, wanted: str, blame: Blame) -> NDArray[Any]:
    """An Arrow array of strings as numbers."""
    try:
        return np.asarray(cells.cast(dtype))
    except ValueError:
        # Arrow does not say which cell it was.
        low, high = 0, len(cells)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                cells[low:middle].cast(dtype)
                low = middle
            except ValueError:
                high = middle
        _refuse(cells, low, wanted, blame)


def _as_numbers(cells: Any, blame: Blame) -> NDArray[np.float64]:
    """NaN where a cell is empty."""
    import pyarrow as pa
    import pyarrow.compute as pc

    missing = pc.is_in(pc.ascii_lower(cells), pa.array(_MISSING))
    numbers = _converted(pc.if_else(missing, "nan", cells), "float64", "a number", blame)
    _require(~(np.abs(numbers) > np.finfo(np.float32).max), cells, "a finite number", blame)
    return numbers


def _as_labels(cells: Any, blame: Blame) -> NDArray[np.uint8]:
    import pyarrow.compute as pc

    digits, wanted = pc.ascii_lower(cells), "a label of 0 or 1 (see data.label)"
    for word, digit in (("false", "0"), ("true", "1")):
        digits = pc.if_else(pc.equal(digits, word), digit, digits)
    labels = _converted(digits, "float64", wanted, blame)
    _require((labels == 0) | (labels == 1), cells, wanted, blame)
    return labels.astype(np.uint8)
