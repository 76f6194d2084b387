"""A label column whose cells may each hold several classes: as a list, or with a separator."""

import ast
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.in_memory import Parts, split_rows
from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput
from orchestrator.tables.columns.cells import Cells
from orchestrator.tables.columns.labelled import LabelledRows
from orchestrator.tables.sheets.sheet import Sheet

_USUAL_SEPARATORS = ",|;"
_MOST_CLASSES = 10_000


class TextLabels(LabelledRows):
    """Where they are sets, the targets are N,K marks, and `classes` names the K."""

    # False if a cell is one label, whatever it holds.
    separator: str | bool | None = None
    are_sets = False

    @property
    def rows(self) -> Parts:
        if not self.are_sets:
            return super().rows
        # Each row counts as its rarest class, so that both splits have that.
        counts = self.targets["train"].sum(0, dtype=np.int64)
        rarest = {
            f"{source}_y": np.where(marks, counts, counts.max() + 1).argmin(1)
            for source, marks in self.targets.items()
        }
        return split_rows(self.options, rarest | self.keys, stratify=True)

    def _with_labels(self, cells: Cells, key: str) -> tuple[Cells, Any]:
        sheet, name = cells.sheet, self._label
        has_lists = _has_lists(sheet, name, self.separator is not False)
        if key == "data.path" and not self.are_sets:
            self.are_sets = has_lists or bool(self.separator) or self.task == "multi_label"
        if self.separator is None and not has_lists and self.task != "regression":
            self._refuse_joined_labels(sheet)
        if not self.are_sets:
            if has_lists:
                raise BadInput(f"{key}: '{name}' holds lists, but the model gives one label.")
            return super()._with_labels(cells, key)
        if self.options.task in ("classification", "regression"):
            raise BadInput(f"task: a row of {sheet.source} has several labels. Use task=auto.")
        sets = [self._set(cell, sheet, row) for row, cell in enumerate(_cells(sheet, name))]
        if not (keep := np.array([labels is not None for labels in sets])).all():
            self.remarks.append(f"{key}: {(~keep).sum():,} row(s) have no label and are left out.")
        return cells.only(keep), _named([labels for labels in sets if labels is not None])

    def _set(self, cell: Any, sheet: Sheet, row: int) -> list[str] | None:
        """None for a gap. An empty list or an empty text has none of the classes."""
        if isinstance(cell, str):
            if cell.strip() in self.spelling.missing:
                return None
            whole = cell.split(self.separator) if isinstance(self.separator, str) else [cell]
            cell = whole if (parsed := _as_list(cell)) is None else parsed
        if cell is None:
            return [] if sheet.delimiter else None
        labels = []
        for label in cell if isinstance(cell, list) else [cell]:
            if not (isinstance(label, str) or (isinstance(label, int | float) and label % 1 == 0)):
                raise BadInput(f"{sheet.at(row, self._label)}: {label!r} is no name of a class.")
            labels.append(" ".join(label.split()) if isinstance(label, str) else str(int(label)))
        return list(filter(None, labels))

    def _targets(self, cells: Cells, values: Any, training: bool) -> NDArray[Any]:
        if not self.are_sets:
            return super()._targets(cells, values, training)
        counts = Counter(label for labels in values for label in labels)
        names = [*counts, *(self.classes or ())]
        keys = cells.keys_of(pa.array(names, pa.large_string())).to_pylist()
        key = dict(zip(names, keys, strict=True))
        spelt = {key[label]: label for label, _ in reversed(counts.most_common())}
        if self.classes is None or (training and spelt.keys() - {key[n] for n in self.classes}):
            order = sorted(spelt, key=int if all(map(str.isdecimal, spelt)) else str)
            self.classes = [spelt[name] for name in order]
            if not 0 < len(self.classes) <= _MOST_CLASSES:
                raise BadInput(f"data.label: '{self._label}' has {len(self.classes):,} classes.")
            self.remarks.append(f"Task: several labels for each row, of {listed(self.classes)}.")
        places = {key[label]: place for place, label in enumerate(self.classes)}
        marks = np.zeros((len(values), len(places)), np.uint8)
        for row, labels in enumerate(values):
            if new := [label for label in labels if key[label] not in places]:
                raise BadInput(
                    f"{cells.sheet.at(row, self._label)}: '{new[0]}' is no class of the training "
                    f"data. Those are {listed(self.classes)}."
                )
            marks[row, [places[key[label]] for label in labels]] = 1
        return marks

    def _refuse_joined_labels(self, sheet: Sheet) -> None:
        """Such parts also occur alone or in another position, unlike those of a name."""
        values = {cell.strip() for cell in sheet.texts(self._label)}
        for mark in _USUAL_SEPARATORS:
            joined = [[part.strip() for part in v.split(mark)] for v in values if mark in v]
            are_numbers = all(re.fullmatch(r"[-+]?[\d.]*(,\d+)?", value) for value in values)
            if are_numbers and (self.spelling.decimal or sheet.delimiter == ";"):
                return
            seen = {(part, min(n, 1)) for parts in joined for n, part in enumerate(parts)}
            names = {part for part, _ in seen}
            free = {n for n in names if n in values or {(n, 0), (n, 1)} <= seen}
            if len(free) > max(len(names) / 2, 1):
                other = "data.decimal=comma" if are_numbers else "data.label_separator=false"
                raise BadInput(
                    f"data.label: in {sheet.source}, '{min(map(mark.join, joined))}' looks like "
                    f"several labels. If so, add \"data.label_separator='{mark}'\". If it is one "
                    f"value, add {other}."
                )


def _cells(sheet: Sheet, name: str) -> list[Any]:
    return list(sheet.column(name).to_pylist())


def _has_lists(sheet: Sheet, name: str, also_in_text: bool) -> bool:
    column = sheet.column(name)
    if column.type.num_fields or not (also_in_text and pa.types.is_large_string(column.type)):
        return bool(column.type.num_fields)
    return any(_as_list(text) is not None for text in column.drop_null().unique().to_pylist())


def _as_list(text: str) -> list[Any] | None:
    """As JSON or pandas writes one into a cell."""
    if not re.fullmatch(r"\s*\[.*\]\s*", text):
        return None
    try:
        value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list) else None


def _named(sets: list[list[str]]) -> list[list[str]]:
    """Lists of one length that repeat 0 and 1 are marks, one for each class."""
    are_marks = len(set(map(len, sets))) == 1 and all(set(row) <= {"0", "1"} for row in sets)
    if are_marks and any(len(set(row)) < len(row) for row in sets):
        return [[str(place) for place, mark in enumerate(row) if mark == "1"] for row in sets]
    return sets
