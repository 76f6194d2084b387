"""Chooses, fits and encodes a table's input columns."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.splitting import Indices
from orchestrator.data.tables.columns.cells import Categories, Cells
from orchestrator.data.tables.columns.fitted import CategoryColumn, FittedColumns, NumberColumn
from orchestrator.data.tables.columns.numerals import Floats
from orchestrator.data.tables.sheets.sheet import listed

Columns = Mapping[str, Floats | Categories]

_ID_NAME = re.compile(r"(.*[\W_])?id|index|unnamed: \d+|__index_level_\d+__")
# A column is left out if its commonest categories cover less than this share of its values.
_LEAST_COVERAGE = 0.05


def is_identifier(name: str, values: Floats | Categories) -> bool:
    """A row number often gives the label away, in a file that is sorted by it."""
    name = name.casefold()
    named = _ID_NAME.fullmatch(name)
    if isinstance(values, Categories) or not (named or name.endswith("id")) or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    # PassengerId counts the rows, and paid does not.
    counts_rows = distinct == len(values) and np.ptp(values) < 2 * distinct
    return bool(distinct > len(values) / 2 if named else counts_rows)


def fit_column(
    name: str, values: Floats | Categories, rows: Indices, max_categories: int
) -> NumberColumn | CategoryColumn | str:
    """What the training `rows` say about a column, or why it is of no use."""
    if isinstance(values, Categories):
        return _fit_categories(name, values, rows, max_categories)
    known = values[rows][~np.isnan(values[rows])]
    if not len(known):
        return "empty"
    gaps, constant = len(known) < len(rows), known.min() == known.max()
    if constant and not gaps:
        return "constant"
    std = 1.0 if constant else float(known.std()) or 1.0
    return NumberColumn(name=name, mean=float(known.mean()), std=std, gaps=gaps)


def _fit_categories(
    name: str, values: Categories, rows: Indices, most: int
) -> CategoryColumn | str:
    counts = np.bincount(values.codes[rows], minlength=len(values.keys))
    if counts.max() == len(rows):
        return "constant"
    repeated = pa.table({"key": values.keys, "count": counts}).filter(counts > 1)
    kept = repeated.sort_by([("count", "descending"), ("key", "ascending")])[:most].to_pydict()
    covered = dict(zip(kept["key"], kept["count"], strict=True))
    gaps = covered.pop("", 0)
    if sum(covered.values()) < _LEAST_COVERAGE * (len(rows) - gaps):
        return "too many different values"
    return CategoryColumn(name=name, categories=sorted(kept["key"]))


def read_columns(cells: Cells, inputs: FittedColumns) -> Columns:
    return {
        **{column.name: cells.numbers(column.name) for column in inputs.numbers},
        **{column.name: cells.categories(column.name) for column in inputs.categories},
    }


def encode(columns: Columns, inputs: FittedColumns) -> NDArray[np.float32]:
    """The rows in the compact form that `TableInputs.expand` takes."""
    parts, start = [], inputs.number_width
    for number in inputs.numbers:
        values = np.asarray(columns[number.name])
        gaps = np.isnan(values)
        parts.append(np.where(gaps, 0, (values - number.mean) / number.std).astype(np.float32))
        parts += [gaps.astype(np.float32)] * number.gaps
    for column in inputs.categories:
        found = columns[column.name]
        assert isinstance(found, Categories)
        positions = found.numbered(column.categories)
        parts.append(np.where(positions < 0, -1, positions + start).astype(np.float32))
        start += len(column.categories)
    return np.ascontiguousarray(np.stack(parts).T)


def unknown_categories(rows: NDArray[np.float32], inputs: FittedColumns) -> list[str]:
    """A remark on them, if there are any."""
    counts = (rows[:, inputs.number_width :] < 0).sum(0)
    found = [f"{c.name} ({n:,})" for c, n in zip(inputs.categories, counts, strict=True) if n]
    remark = f"Cells of a rare or unseen category, read as none of the known: {listed(found)}."
    return [remark] if found else []
