"""A table's label column, as classes or as numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.errors import BadInput
from orchestrator.tables.columns.cells import Categories, Cells
from orchestrator.tables.sheets.numerals import Floats

_MOST_NUMBERED_CLASSES = 20
_MOST_CLASSES = 10_000


def labelled(values: Floats | Categories) -> NDArray[np.bool_]:
    return values.numbered([""]) < 0 if isinstance(values, Categories) else ~np.isnan(values)


def choose_task(values: Floats | Categories) -> tuple[str, str]:
    """The task that suits the labels, and why."""
    if isinstance(values, Categories):
        return "classification", "it holds text or codes"
    known = values[~np.isnan(values)]
    if (known != np.floor(known)).any():
        return "regression", "it holds fractions"
    distinct = len(np.unique(known))
    few = distinct <= min(_MOST_NUMBERED_CLASSES, max(len(values) // 2, 2))
    return (
        "classification" if few else "regression",
        f"it holds {distinct:,} different whole numbers",
    )


def is_numeral(text: str) -> bool:
    """Whether the number that it stands for would be written just so."""
    try:
        return np.format_float_positional(float(text), trim="-") == text
    except ValueError:
        return False


def spelt_as_codes(cells: Cells, name: str, numbers: Floats, task: str | None) -> bool:
    """Whether labels that can be read as numbers would lose something by it, as 0101 does."""
    if task != "classification" and choose_task(numbers)[0] != "classification":
        sample = cells.sample.texts(name).drop_null().unique().to_pylist()
        padded = any(text[0] == "0" for text in sample) and all(map(str.isdecimal, sample))
        return padded and len(set(map(len, sample))) == 1 and len(sample[0]) > 2
    keys = cells.categories(name).keys.to_pylist()
    # A dash is a gap here too, while a word such as None is a class.
    return any(not is_numeral(key) for key in keys if any(map(str.isalnum, key)))


class Classes:
    """The classes of one file. Every row has a label."""

    def __init__(self, cells: Cells, name: str, values: Floats | Categories) -> None:
        self._cells, self._name = cells, name
        self.respelled: list[str] = []
        if isinstance(values, Categories):
            self._require_few(len(values.keys), len(values.codes))
            self.names = self._commonest_spellings()
            self.codes = values.numbered(self._keys(self.names))
        else:
            distinct = np.unique(values)
            self._require_few(len(distinct), len(values))
            self.names = [np.format_float_positional(n + 0.0, trim="-") for n in distinct]
            self.codes = np.searchsorted(distinct, values).astype(np.int32)

    def all_among(self, known: list[str]) -> bool:
        return set(self._keys(self.names)) <= set(self._keys(known))

    def targets(self, known: list[str]) -> NDArray[Any]:
        """Each row's position in `known`, or -1."""
        found = Categories(pa.array(self._keys(self.names), pa.large_string()), self.codes)
        return found.numbered(self._keys(known)).astype(np.int64)

    def _keys(self, names: list[str]) -> list[str]:
        return list(self._cells.keys_of(pa.array(names, pa.large_string())).to_pylist())

    def _commonest_spellings(self) -> list[str]:
        counted = self._cells.texts(self._name).value_counts().to_pylist()
        ranked = [c["values"] for c in sorted(counted, key=lambda c: (-c["counts"], c["values"]))]
        names: dict[str, str] = {}
        for key, spelling in zip(self._keys(ranked), ranked, strict=True):
            if names.setdefault(key, spelling) != spelling:
                self.respelled.append(f"'{spelling}' as '{names[key]}'")
        return [names[key] for key in sorted(names)]

    def _require_few(self, classes: int, rows: int) -> None:
        if classes > _MOST_CLASSES or (classes > 1000 and classes > rows / 2):
            raise self.too_many(classes, rows)

    def too_many(self, classes: int, rows: int) -> BadInput:
        return BadInput(
            f"data.label: the column '{self._name}' of {self._cells.sheet.source} has "
            f"{classes:,} different values in {rows:,} rows, which is too many for classes. "
            "Choose another column, or task=regression for numbers."
        )
