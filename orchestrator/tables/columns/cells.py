"""Reads a sheet's columns as numbers, dates or categories."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.errors import BadInput
from orchestrator.tables.columns import dates
from orchestrator.tables.columns.dates import Dates
from orchestrator.tables.columns.fitted import Counting, DateOrder, Spelling
from orchestrator.tables.sheets import numerals
from orchestrator.tables.sheets.numerals import Floats, by_decimal_mark
from orchestrator.tables.sheets.sheet import Sheet, is_text

_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d"
# The open end of a scale, such as 3+ or "5 or more".
_BOUND = re.compile(r"(?i)[<>≤≥]=? ?\d+|\d+ ?(\+|(or |and )?(more|less|fewer|over|under))")
# Currencies of countries where 1.500 is fifteen hundred.
_GROUPS_BY_POINTS = re.compile(r"(?i)€|₫|₺|R\$|\b(eur|rp|kr|zł)(\b|\d)")
_MOST_STEPS_OF_A_SCALE = 20
_LARGEST = float(np.finfo(np.float32).max)
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Categories:
    """Row i holds `keys[codes[i]]`. The key of a missing value is empty."""

    keys: pa.Array
    codes: NDArray[np.int32]

    def numbered(self, known: list[str]) -> NDArray[np.int32]:
        """Each row's position in `known`, or -1."""
        positions = pc.index_in(self.keys, pa.array(known, self.keys.type))
        return np.asarray(positions.fill_null(-1))[self.codes]


Values = Floats | Dates | Categories


class Cells:
    def __init__(self, sheet: Sheet, spelling: Spelling) -> None:
        self.sheet, self._spelling = sheet, spelling
        self.first_rules = spelling.version == 1
        # Earlier versions went by how a column's numbers and dates look.
        self.guesses = spelling.version < 3
        self._marks_seen: set[str] = set()
        self._units = dict(spelling.units)
        self._gaps = ["", *(mark.strip().lower() for mark in spelling.missing)]
        self._gaps += () if self.first_rules else numerals.ERRORS
        self._no_number = numerals.FIRST_NO_NUMBER if self.first_rules else numerals.NO_NUMBER
        self._numeric_gaps = []
        for mark in spelling.missing:
            with suppress(ValueError):
                if np.isfinite(float(mark)):
                    self._numeric_gaps.append(float(mark))

    def only(self, keep: NDArray[Any]) -> "Cells":
        return Cells(self.sheet.only(keep), self._spelling)

    @cached_property
    def sample(self) -> "Cells":
        sheet = self.sheet.sample(_SAMPLE_ROWS)
        return self if sheet is self.sheet else Cells(sheet, self._spelling)

    def learnt(self) -> Spelling:
        """With the decimal mark and the units of the columns that were read so far."""
        marks = self._marks_seen
        habits = {self.sheet.delimiter: min(marks)} if len(marks) == 1 else {}
        units = dict(sorted(self._units.items()))
        headings = [] if self.guesses else list(self.sheet.headings)
        return self._spelling.model_copy(
            update={"habits": habits, "units": units, "headings": headings}
        )

    def texts(self, name: str, also_missing: tuple[str, ...] = ()) -> pa.Array:
        """Trimmed, and null where missing."""
        return self._trimmed(self.sheet.strings(name), also_missing)

    def _trimmed(self, strings: pa.Array, also_missing: tuple[str, ...] = ()) -> pa.Array:
        texts = pc.utf8_trim_whitespace(strings)
        marks = pa.array([*self._gaps, *also_missing], texts.type)
        missing = pc.is_in(pc.utf8_lower(texts), marks)
        return pc.if_else(missing, None, texts) if pc.any(missing).as_py() else texts

    def categories(self, name: str) -> Categories:
        spellings = self.sheet.strings(name).dictionary_encode(null_encoding="encode")
        keys = self.keys_of(self._trimmed(spellings.dictionary).fill_null("")).dictionary_encode()
        return Categories(keys.dictionary, keys.indices.to_numpy()[spellings.indices.to_numpy()])

    def keys_of(self, texts: pa.Array) -> pa.Array:
        """The same for all spellings of one category."""
        keys = pc.utf8_normalize(texts, "NFC")
        if not self.first_rules:  # Only full-width letters, since 5² is not 52.
            wide = pc.match_substring_regex(keys, r"[\x{ff01}-\x{ff5e}]")
            keys = pc.if_else(wide, pc.utf8_normalize(keys, "NFKC"), keys)
        keys = pc.replace_substring_regex(keys, r"[\s\x{a0}]+", " ")
        # pandas writes whole numbers as 1.0 once their column has a gap.
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)[.,]00?$", r"\1")
        # A typed timestamp is written in full, where a CSV has a date or whole seconds.
        keys = pc.replace_substring_regex(keys, rf"^({_DATE})[ T]({_TIME})(\.0+)?$", r"\1 \2")
        keys = pc.replace_substring_regex(keys, rf"^({_DATE}) 00:00:00$", r"\1")
        if self._spelling.match_case:
            return keys
        if not self.guesses:  # Some files end each row with a full stop.
            keys = pc.replace_substring_regex(keys, r"([\pL\pN])\.$", r"\1")
        return pc.utf8_lower(keys)

    def numbers(self, name: str) -> Floats:
        """NaN where missing."""
        values = self._numbers(name, may_be_text=False)
        assert values is not None
        return values

    def numbers_or_categories(self, name: str) -> Floats | Categories:
        values = self._numbers(name, may_be_text=True)
        return self.categories(name) if values is None else values

    def numbers_or_dates(self, name: str, ignorable: bool = True) -> Floats | Dates | None:
        """None if the column holds neither."""
        if not self.first_rules and self._holds_dates(name):
            found = self.dates(name)
            self._require_plain_years(name, found.seconds, ignorable)
            return found
        values = self._numbers(name, may_be_text=True)
        if values is None or self.first_rules:
            return values
        counting = dates.counting_of(name, values, self.guesses)
        return Dates(dates.counted(values, counting), None, counting) if counting else values

    def _numbers(self, name: str, may_be_text: bool) -> Floats | None:
        column = self.sheet.chunks(name)
        if _is_numeric(column.type):
            values = np.asarray(column.cast(pa.float64(), safe=False))
            if self._numeric_gaps:
                values = np.where(np.isin(values, self._numeric_gaps), np.nan, values)
        elif not self._numeric_gaps and (plain := numerals.plain_numbers(column)):
            values = plain[0]
            self._marks_seen.update(plain[1])
        elif (may_be_text and self.sample is not self and self.sample._only_words(name)) or (
            written := self._written_numbers(name, may_be_text)
        ) is None:
            return None
        else:
            values = written
        if np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values)) > _LARGEST:
            row = int((np.abs(values) > _LARGEST).argmax())
            raise BadInput(
                f"{self.sheet.at(row, name)}: {values[row]} is too large to learn from. "
                "Correct it, or leave the cell empty."
            )
        return values

    def _readings(self, name: str) -> tuple[pa.Array, str, dict[str, Floats], NDArray[Any]]:
        """The cells, their unit, their values by decimal mark, and which of them are no number."""
        texts = self.texts(name, self._no_number)
        unit = "" if self.first_rules else self._units.get(name) or numerals.unit_of(texts)
        if unit and not self.guesses:  # A unit without its number is a gap.
            texts = self.texts(name, (*self._no_number, unit, f"{unit}s"))
        readings = by_decimal_mark(texts, unit, accounting=not self.first_rules)
        unread = np.all([np.isnan(values) for values in readings.values()], 0)
        return texts, unit, readings, np.asarray(texts.is_valid()) & unread

    def _only_words(self, name: str) -> bool:
        return bool(self._readings(name)[3].mean() > 0.9)

    def _written_numbers(self, name: str, may_be_text: bool) -> Floats | None:
        texts, unit, readings, odd = self._readings(name)
        present = np.asarray(texts.is_valid())
        if may_be_text and self._is_text(name, texts, present, odd):
            return None
        if odd.any():
            kind = f"a number in {unit}" if unit else "a number", "numbers"
            raise self._odd_cells(name, texts, odd, kind, may_be_text)
        self._units |= {name: unit} if unit else {}
        values = self._settled(name, texts, readings, present)
        percents = np.asarray(pc.ends_with(texts, "%").fill_null(False))
        if not self.first_rules and percents.any() and (bare := ~percents & (values > 1)).any():
            row = int(bare.argmax())
            raise BadInput(
                f"{self.sheet.at(row, name)}: '{texts[row]}' has no percent sign, but "
                f"'{texts[int(percents.argmax())]}' has. Write all of them alike."
            )
        return values

    def _is_text(
        self, name: str, texts: pa.Array, present: NDArray[Any], odd: NDArray[Any]
    ) -> bool:
        """A few cells or a few words among numbers are mistakes, not categories."""
        cells, words = present.sum(), odd.sum()
        if words == cells:
            return bool(cells) or self.texts(name).null_count < len(texts)
        if words and not self.first_rules and len(texts.unique()) <= _MOST_STEPS_OF_A_SCALE:
            counts = texts.filter(odd).value_counts().to_pylist()
            if all(c["counts"] > 1 or _BOUND.fullmatch(c["values"]) for c in counts):
                return True
        if words <= max(cells / 10, 1):
            return False
        return bool(words >= cells / 2 or len(texts.filter(odd).unique()) > 3)

    def _odd_cells(
        self, name: str, texts: pa.Array, odd: NDArray[Any], kind: tuple[str, str], fitting: bool
    ) -> BadInput:
        row, others = int(odd.argmax()), odd.sum() - 1
        text, *words = (f"'{word[:60]}'" for word in texts.filter(odd).unique()[:6].to_pylist())
        options = (
            f" If it marks a gap, add it to data.missing. If the column holds categories, set "
            f"\"data.categorical=['{name}']\"."
        )
        return BadInput(
            f"{self.sheet.at(row, name)}: {text} is not {kind[0]}"
            + (f", nor are {others:,} more cell(s)" if others else "")
            + (f" such as {', '.join(words)}" if words else "")
            + f", but the column holds {kind[1]}. Correct it, or leave the cell empty."
            + (options if fitting else "")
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
        # Dollars and pounds are written with a decimal point, and never to a tenth of a cent.
        if mark is None and re.fullmatch(r"[-(]?[$£₹¥]-?\d+,\d{3}\)?", text) and delimiter != ";":
            mark = "point"
        may_group = "," in text or delimiter == ";" or _GROUPS_BY_POINTS.search(text)
        if mark is None and (may_group or (not self.guesses and _looks_grouped(texts))):
            raise BadInput(
                f"{self.sheet.at(row, name)}: the mark in '{text}' may be a decimal mark or "
                "group thousands, and no other cell tells which. Save the numbers without "
                "grouping, or train with data.decimal=point or data.decimal=comma."
            )
        return "," if mark in ("comma", ",") else "."

    @property
    def _text_columns(self) -> list[str]:
        kinds = zip(self.sheet.names, self.sheet.table.schema.types, strict=True)
        return [name for name, kind in kinds if name and is_text(kind)]

    @cached_property
    def _evident_mark(self) -> str | None:
        """The decimal mark of all the columns that leave no doubt."""
        cells, found = self if self.first_rules else self.sample, set[str]()
        for name in self._text_columns:
            texts, _, readings, _ = cells._readings(name)
            marks = _fitting(readings, np.asarray(texts.is_valid()))
            found.update(marks if len(marks) == 1 else ())
        return found.pop() if len(found) == 1 else None

    def _holds_dates(self, name: str) -> bool:
        kind = self.sheet.chunks(name).type
        if not is_text(kind):
            return _is_date(kind) or bool(pa.types.is_time(kind))
        texts = self.sample.texts(name, self._no_number).drop_null()
        texts = texts[:: len(texts) // 100 + 1]
        if (stated := self._by_stated_format(texts)) is not None and np.isfinite(
            stated
        ).mean() >= 0.9:
            return True
        # Every spelling has a digit, and then a mark or a word that no number has.
        likely = pc.match_substring_regex(texts, r"\d.*[-/: \pL]|\pL.*\d|\d\.\d+\.\d")
        if not len(texts) or pc.mean(likely).as_py() < 0.9:
            return False
        return bool(np.isfinite(np.fmax(*dates.by_order(texts).values())).mean() >= 0.9)

    def _by_stated_format(self, texts: pa.Array) -> Floats | None:
        """None if no cell has the form of `data.date_format`."""
        if not self._spelling.date_format:
            return None
        seconds = dates.by_format(texts, self._spelling.date_format)
        return seconds if np.isfinite(seconds).any() else None

    def dates(
        self, name: str, order: DateOrder | None = None, counting: Counting | None = None
    ) -> Dates:
        """`order` and `counting` are those of the training file, for cells that leave it open."""
        if _is_date(self.sheet.chunks(name).type):
            return Dates(dates.seconds_of(self.sheet.column(name)))
        if counting and not self._holds_dates(name):
            numbers = self.numbers(name)
            seconds = dates.counted(numbers, counting)
            readings: dict[DateOrder, Floats] = {"day_first": seconds, "month_first": seconds}
            texts = self.texts(name, self._no_number)
        else:
            texts = self.texts(name, (*self._no_number, "nat", "0000-00-00", "0000-00-00 00:00:00"))
            if (stated := self._by_stated_format(texts)) is not None:
                if (odd := np.asarray(texts.is_valid()) & np.isnan(stated)).any():
                    kind = f"of the form {self._spelling.date_format} (data.date_format)", "dates"
                    raise self._odd_cells(name, texts, odd, kind, fitting=True)
                return Dates(stated)
            readings = dates.by_order(texts)
        present = np.asarray(texts.is_valid())
        if (odd := present & np.isnan(np.fmax(*readings.values()))).any():
            raise self._odd_cells(name, texts, odd, ("a date or a time", "those"), fitting=True)
        orders = _fitting(readings, present)
        if not orders:
            month, day = (int((present & np.isnan(found)).argmax()) for found in readings.values())
            raise BadInput(
                f"{self.sheet.at(day, name)}: '{texts[day]}' has the day first, but "
                f"'{texts[month]}' on {self.sheet.place(month)} has the month first. Use one order."
            )
        differ = present & (readings["day_first"] != readings["month_first"])
        if not differ.any():
            return Dates(readings["day_first"])
        if len(orders) == 2:
            orders = [order or self._order_in_doubt(name, texts, int(differ.argmax()))]
        return Dates(readings[orders[0]], orders[0])

    def _require_plain_years(self, name: str, seconds: Floats, ignorable: bool) -> None:
        if not is_text(self.sheet.chunks(name).type):
            return
        texts = self.sample.texts(name, self._no_number).drop_null()
        stated = bool(self._spelling.dates) or self._by_stated_format(texts) is not None
        if doubt := dates.doubt_about_years(texts, seconds, stated):
            other = f", or leave the column out with \"data.ignore=['{name}']\"" * ignorable
            advice = f"Write years with four digits{other}."
            raise BadInput(f"{self.sheet.source}, column '{name}': {doubt} {advice}")

    def _order_in_doubt(self, name: str, texts: pa.Array, row: int) -> DateOrder:
        if self._spelling.dates:
            return self._spelling.dates
        evident = set[DateOrder]()
        for other in filter(self._holds_dates, self._text_columns):
            cells = self.sample.texts(other, self._no_number)
            orders = _fitting(dates.by_order(cells), np.asarray(cells.is_valid()))
            evident.update(orders if len(orders) == 1 else ())
        if len(evident) == 1:
            return evident.pop()
        if self.guesses and re.match(r"\d+\.", texts[row].as_py()):
            return "day_first"
        raise BadInput(
            f"{self.sheet.at(row, name)}: '{texts[row]}' may have the day or the month first, and "
            "no other cell tells which. Write dates as 2024-01-31, or train with "
            "data.dates=day_first, data.dates=month_first or data.date_format."
        )


def _fitting(readings: dict[Any, Floats], present: NDArray[Any]) -> list[Any]:
    return [way for way, values in readings.items() if not (present & np.isnan(values)).any()]


def _looks_grouped(texts: pa.Array) -> bool:
    """As 950 beside 1.200 does: whoever keeps a fraction's last zero would write 950.000."""
    patterns = r"^[1-9]\d\d?$", r"\.\d\d0$"
    return all(pc.any(pc.match_substring_regex(texts, each)).as_py() for each in patterns)


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
