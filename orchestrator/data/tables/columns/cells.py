"""Reads a sheet's columns as numbers or as categories."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.tables.columns.fitted import Spelling
from orchestrator.data.tables.columns.numerals import Floats, by_decimal_mark
from orchestrator.data.tables.sheets.sheet import Sheet
from orchestrator.errors import BadInput

# Among text, these may well be categories.
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "?", ".", "-", "--", "\u2013", "\u2014")
_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d"
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Categories:
    """Row i holds `keys[codes[i]]`. The key of a missing value is empty."""

    keys: pa.Array
    codes: NDArray[np.int32]

    def numbered(self, known: list[str]) -> NDArray[np.int32]:
        """Each row's position in `known`, or -1."""
        positions = pc.index_in(self.keys, pa.array(known, self.keys.type))
        return np.asarray(positions.fill_null(-1))[self.codes]


class Cells:
    def __init__(self, sheet: Sheet, spelling: Spelling) -> None:
        self.sheet, self._spelling = sheet, spelling
        self._marks_seen: set[str] = set()

    @property
    def habits(self) -> dict[str, str]:
        """The decimal mark that went with this delimiter, in the columns read so far."""
        return {self.sheet.delimiter: min(self._marks_seen)} if len(self._marks_seen) == 1 else {}

    def texts(self, name: str, also_missing: tuple[str, ...] = ()) -> pa.Array:
        """Trimmed, and null where missing."""
        column = self.sheet.column(name)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            texts = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        except pa.ArrowException:
            raise BadInput(
                f"{self.sheet.source}: the column '{name}' holds {column.type}, which is neither "
                f"numbers nor text. Leave it out with data.ignore=[{name}]."
            ) from None
        marks = ["", *(mark.strip().lower() for mark in self._spelling.missing), *also_missing]
        missing = pc.is_in(pc.utf8_lower(texts), pa.array(marks, texts.type))
        return pc.if_else(missing, None, texts) if pc.any(missing).as_py() else texts

    def categories(self, name: str) -> Categories:
        spellings = self.texts(name).fill_null("").dictionary_encode()
        keys = self.keys_of(spellings.dictionary).dictionary_encode()
        return Categories(keys.dictionary, keys.indices.to_numpy()[spellings.indices.to_numpy()])

    def keys_of(self, texts: pa.Array) -> pa.Array:
        """The same for all spellings of one category."""
        keys = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFC"), r"[\s\x{a0}]+", " ")
        # pandas writes whole numbers as 1.0 once their column has a gap.
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)[.,]00?$", r"\1")
        # A typed timestamp is written in full, where a CSV has a date or whole seconds.
        keys = pc.replace_substring_regex(keys, rf"^({_DATE})[ T]({_TIME})(\.0+)?$", r"\1 \2")
        keys = pc.replace_substring_regex(keys, rf"^({_DATE}) 00:00:00$", r"\1")
        return keys if self._spelling.match_case else pc.utf8_lower(keys)

    def numbers(self, name: str) -> Floats:
        """NaN where missing."""
        values = self._numbers(name, may_be_text=False)
        assert values is not None
        return values

    def numbers_or_categories(self, name: str) -> Floats | Categories:
        values = self._numbers(name, may_be_text=True)
        return self.categories(name) if values is None else values

    def _numbers(self, name: str, may_be_text: bool) -> Floats | None:
        if _is_numeric(self.sheet.table.field(self.sheet.position(name)).type):
            values = self._typed(name)
        else:
            texts = self.texts(name, _NO_NUMBER)
            readings, present = by_decimal_mark(texts), np.asarray(texts.is_valid())
            odd = present & np.all([np.isnan(values) for values in readings.values()], 0)
            if may_be_text and self._is_text(name, texts, present, odd):
                return None
            if odd.any():
                raise self._odd_cell(name, texts, odd, may_be_text)
            values = self._settled(name, texts, readings, present)
        if len(vast := np.flatnonzero(np.abs(values) > _LARGEST)):
            raise BadInput(
                f"{self.sheet.at(vast[0], name)}: {values[vast[0]]} is too large to learn from. "
                "Correct it, or leave the cell empty."
            )
        return values

    def _typed(self, name: str) -> Floats:
        values = np.array(self.sheet.column(name).cast(pa.float64(), safe=False))
        for mark in self._spelling.missing:
            with suppress(ValueError):
                values[values == float(mark)] = np.nan
        return values

    def _is_text(
        self, name: str, texts: pa.Array, present: NDArray[Any], odd: NDArray[Any]
    ) -> bool:
        """A few cells or a few words among numbers are mistakes, not categories."""
        cells, words = present.sum(), odd.sum()
        if words == cells:
            return bool(cells) or self.texts(name).null_count < len(texts)
        if words <= max(cells / 10, 1):
            return False
        return bool(words >= cells / 2 or len(texts.filter(odd).unique()) > 3)

    def _odd_cell(
        self, name: str, texts: pa.Array, odd: NDArray[Any], may_be_text: bool
    ) -> BadInput:
        row, others = int(odd.argmax()), odd.sum() - 1
        text = texts[row].as_py()[:60]
        options = (
            f" If it marks a gap, add it to data.missing. If the column holds categories, set "
            f"\"data.categorical=['{name}']\"."
        )
        return BadInput(
            f"{self.sheet.at(row, name)}: '{text}' is not a number"
            + (f", nor are {others:,} more cell(s)" if others else "")
            + ", but the column holds numbers. Correct it, or leave the cell empty."
            + options * may_be_text
        )

    def _settled(
        self, name: str, texts: pa.Array, readings: dict[str, Floats], present: NDArray[Any]
    ) -> Floats:
        """The values under the decimal mark that the column uses."""
        marks = _fitting(readings, present)
        if not marks:
            comma, point = (int((present & np.isnan(readings[mark])).argmax()) for mark in ".,")
            raise BadInput(
                f"{self.sheet.at(comma, name)}: '{texts[comma]}' has a decimal comma, but "
                f"'{texts[point]}' on {self.sheet.place(point)} has a point. Use one of them."
            )
        if len(marks) == 2:
            differ = present & (readings["."] != readings[","])
            if not differ.any():
                return readings["."]
            marks = [self._mark_in_doubt(name, texts, int(differ.argmax()))]
        self._marks_seen.update(marks)
        return readings[marks[0]]

    def _mark_in_doubt(self, name: str, texts: pa.Array, row: int) -> str:
        text, delimiter = texts[row].as_py(), self.sheet.delimiter
        mark = self._spelling.decimal or self._evident_mark or self._spelling.habits.get(delimiter)
        if mark is None and ("," in text or delimiter == ";"):
            raise BadInput(
                f"{self.sheet.at(row, name)}: the mark in '{text}' may be a decimal mark or "
                "group thousands, and no other cell tells which. Save the numbers without "
                "grouping, or train with data.decimal=point or data.decimal=comma."
            )
        return "," if mark in ("comma", ",") else "."

    @cached_property
    def _evident_mark(self) -> str | None:
        """The decimal mark of all the columns that leave no doubt."""
        found: set[str] = set()
        for name, kind in zip(self.sheet.names, self.sheet.table.schema.types, strict=True):
            if name and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
                texts = self.texts(name, _NO_NUMBER)
                marks = _fitting(by_decimal_mark(texts), np.asarray(texts.is_valid()))
                found.update(marks if len(marks) == 1 else ())
        return found.pop() if len(found) == 1 else None


def _fitting(readings: dict[str, Floats], present: NDArray[Any]) -> list[str]:
    return [mark for mark, values in readings.items() if not (present & np.isnan(values)).any()]


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )
