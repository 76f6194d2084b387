"""Which columns a click log has, and what each is for."""

import csv
import re
from collections import Counter
from typing import Literal

from pydantic import Field

from orchestrator.clicks.data.lines import Lines
from orchestrator.data.plain_text import DELIMITERS, Encoding
from orchestrator.errors import BadInput, suggest
from orchestrator.schema import Config, Count, Text

_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_USUAL_LABELS = ("label", "click", "clicked")
# Row numbers, as Criteo and pandas write them.
_USUALLY_IGNORED = ("id", "")
_IF_A_TITLE = "If this line is a title above the header, delete it."
_NUMBER = re.compile(r"[+-]?[\d.]+")


class Layout(Config):
    """Names match in any case."""

    format: Literal["csv", "multislot"]
    header: bool | None
    # The order in a file that has no header.
    columns: list[str]
    label: str
    slots: list[str]
    # The slots whose numbers are put in buckets.
    counts: list[str]
    # How many values each has.
    floats: dict[str, Count]
    encoding: str | None = Field(default=None, exclude_if=lambda name: name is None)

    def columns_of(self, lines: Lines, labelled: bool) -> tuple[list[str], bool]:
        """A file's columns, spelt as they are here, and whether its first line names them."""
        if self.format == "multislot":
            width, has_header = len(_slot_sizes(lines)), False
        else:
            first = cells_of(lines, 0, lines.delimiter)
            width, has_header = len(first), _is_header(first, self.header, self.columns, labelled)
        needed = [*[self.label] * labelled, *self.slots, *self.floats]
        if has_header:
            names = _spelt_like(first, self.columns)
            _require_distinct(names, f"{lines.path}, line {lines.numbers[0]}")
            for name in needed:
                if name not in names:
                    lines.fail(0, name, f"the header has no such column. {suggest(name, names)}")
            return names, True
        criteo = _spelt_like(_CRITEO, self.columns)
        for order in (self.columns, criteo):
            for names in (order, [name for name in order if name != self.label]):
                if len(names) == width and set(needed) <= set(names):
                    return names, False
        return self.columns, False


class LayoutOptions(Config):
    """What the user says of the columns. Each is given by name, or by position from 0."""

    format: Literal["auto", "csv", "multislot"] = "auto"
    header: bool | None = None
    columns: list[Text] | None = None
    label: Text | None = None
    counts: list[Text] = []
    floats: list[Text] = []
    ignore: list[Text] | None = None
    encoding: Encoding | None = None

    def layout_of(self, lines: Lines) -> Layout:
        delimited = any(mark in lines.texts[0].strip() for mark in DELIMITERS)
        is_csv = self.format == "csv" or (self.format == "auto" and delimited)
        names = self._csv_names(lines) if is_csv else self._multislot_names(lines)
        ignored = _chosen("ignore", self.ignore, names, _USUALLY_IGNORED)
        label = self._label(lines, names, ignored, by_position=not is_csv)
        floats = _chosen("floats", self.floats, names)
        counts = _chosen("counts", self.counts, names)
        if self.counts and not is_csv:
            raise BadInput("data.counts: MultiSlot files hold ids already. Leave it out.")
        slots = [name for name in names if name not in (label, *ignored, *floats)]
        if not slots:
            raise BadInput(f"{lines.path}: no column is left for ids. It has {', '.join(names)}.")
        sizes = {} if is_csv else dict(zip(names, _slot_sizes(lines), strict=False))
        return Layout(
            format="csv" if is_csv else "multislot",
            header=self.header,
            encoding=self.encoding,
            columns=names,
            label=label,
            slots=slots,
            counts=[name for name in slots if name in counts],
            floats={name: sizes.get(name, 1) for name in floats if name not in (label, *ignored)},
        )

    def _csv_names(self, lines: Lines) -> list[str]:
        first = cells_of(lines, 0, lines.delimiter)
        known = [*(self.columns or []), self.label or "label"]
        if _is_header(first, self.header, known, labelled=True):
            return _require_distinct(first, f"{lines.path}, line {lines.numbers[0]}")
        if self.columns:
            return _require_distinct(self.columns, "data.columns")
        if len(first) == len(_CRITEO):
            return _CRITEO
        if not (self.label or "").isdecimal():
            lines.fail(
                0,
                None,
                f"there is no header, and {len(first)} columns where Criteo's layout has 40. "
                "Name them with data.columns=[label,user,item].",
            )
        return _numbered(len(first))

    def _multislot_names(self, lines: Lines) -> list[str]:
        if self.columns:
            return _require_distinct(self.columns, "data.columns")
        if not (sizes := _slot_sizes(lines)):
            fault = "this is neither CSV nor MultiSlot, which starts with a count."
            lines.fail(0, "slot0", f"{fault} {_IF_A_TITLE}")
        return _numbered(len(sizes))

    def _label(self, lines: Lines, names: list[str], ignored: list[str], by_position: bool) -> str:
        found = _chosen("label", [self.label] if self.label else None, names, _USUAL_LABELS)
        if by_position:
            found += [name for name in names if name not in ignored]
        if not found:
            fault = f"none of the columns {names} is a label. Name it with data.label."
            lines.fail(0, None, f"{fault} {_IF_A_TITLE}")
        return found[0]


def cells_of(lines: Lines, row: int, delimiter: str) -> list[str]:
    quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    try:
        cells = next(csv.reader([lines.texts[row]], delimiter=delimiter, quoting=quoting))  # type: ignore[arg-type]
    except csv.Error as error:
        lines.fail(row, None, f"{error}.")
    return [cell.strip(' \xa0"') for cell in cells]


def _is_header(cells: list[str], stated: bool | None, known: list[str], labelled: bool) -> bool:
    """A line of labelled data always holds a label, so a line of only words is a header."""
    if stated is not None:
        return stated
    if any(_NUMBER.fullmatch(cell) or cell.lower() in ("true", "false") for cell in cells):
        counting = [str(position) for position in range(len(cells))]
        return len(cells) > 4 and cells == counting
    return labelled or bool(set(_spelt_like(cells, known)) & set(known) - {""})


def _slot_sizes(lines: Lines) -> list[int]:
    """As far as the first line makes sense. The parser reports what is wrong with it."""
    words, sizes, at = lines.texts[0].split(), list[int](), 0
    while at < len(words) and (sizes or words[0].isdecimal()):
        sizes.append(max(int(words[at][:9]), 1) if words[at].isdecimal() else len(words))
        at += sizes[-1] + 1
    return sizes


def _numbered(count: int) -> list[str]:
    return [f"slot{position}" for position in range(count)]


def _spelt_like(names: list[str], known: list[str]) -> list[str]:
    spelling = {name.casefold(): name for name in known}
    return [spelling.get(name.casefold(), name) for name in names]


def _require_distinct(names: list[str], source: str) -> list[str]:
    for name, times in Counter(name.casefold() for name in names if name).items():
        if times > 1:
            raise BadInput(f"{source}: {times} columns are called '{name}'. Rename one.")
    return names


def _chosen(
    key: str, given: list[str] | None, names: list[str], usual: tuple[str, ...] = ()
) -> list[str]:
    if given is None:
        return [name for name in _spelt_like(list(usual), names) if name in names]
    chosen = []
    for word in _spelt_like(given, names):
        if word not in names and not (word.isdecimal() and int(word) < len(names)):
            raise BadInput(f"data.{key}: there is no column '{word}'. {suggest(word, names)}")
        chosen.append(word if word in names else names[int(word)])
    return chosen
