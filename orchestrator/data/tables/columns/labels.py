"""A table's label column, as classes or as numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.tables.columns.cells import Categories, Cells
from orchestrator.data.tables.columns.numerals import Floats
from orchestrator.errors import BadInput

_MOST_NUMBERED_CLASSES = 20
_MOST_CLASSES = 10_000


def labelled(values: Floats | Categories) -> NDArray[np.bool_]:
    return values.numbered([""]) < 0 if isinstance(values, Categories) else ~np.isnan(values)


def choose_task(values: Floats | Categories) -> tuple[str, str]:
    """The task that suits the labels, and why."""
    if isinstance(values, Categories):
        return "classification", "it holds text"
    distinct = np.unique(values[~np.isnan(values)])
    if (distinct % 1).any():
        return "regression", "it holds fractions"
    few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, max(len(values) // 2, 2))
    reason = f"it holds {len(distinct):,} different whole numbers"
    return "classification" if few else "regression", reason


class Classes:
    """The classes of one file. Every row has a label."""

    def __init__(self, cells: Cells, name: str, values: Floats | Categories) -> None:
        self._cells, self._name = cells, name
        self.respelled: list[str] = []
        if isinstance(values, Categories):
            self._require_few(len(values.keys), len(values.codes))
            self.names = self._commonest_spellings()
            self._codes = values.numbered(self._keys(self.names))
        else:
            distinct, codes = np.unique(values, return_inverse=True)
            self._require_few(len(distinct), len(values))
            self.names = [np.format_float_positional(n + 0.0, trim="-") for n in distinct]
            self._codes = codes.astype(np.int32)

    def all_among(self, known: list[str]) -> bool:
        return set(self._keys(self.names)) <= set(self._keys(known))

    def targets(self, known: list[str]) -> NDArray[Any]:
        found = Categories(pa.array(self._keys(self.names), pa.large_string()), self._codes)
        targets = found.numbered(self._keys(known)).astype(np.int64)
        if (targets < 0).any():
            row = int(targets.argmin())
            raise BadInput(
                f"{self._cells.sheet.at(row, self._name)}: '{self.names[self._codes[row]]}' is no "
                f"class of the training data, which begin with {', '.join(known[:10])}."
            )
        return targets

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
            raise BadInput(
                f"data.label: the column '{self._name}' of {self._cells.sheet.source} has "
                f"{classes:,} different values in {rows:,} rows, which is too many for classes. "
                "Choose another column, or task=regression for numbers."
            )
