"""Fits and encodes a table's input columns."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.remarks import listed
from orchestrator.data.splitting import Indices
from orchestrator.errors import BadInput
from orchestrator.tables.columns.cells import Categories, Cells, Values
from orchestrator.tables.columns.dates import DAY, PARTS, Dates
from orchestrator.tables.columns.fitted import (
    CategoryColumn,
    DateColumn,
    FittedColumns,
    NumberColumn,
)
from orchestrator.tables.columns.roles import TOO_MANY
from orchestrator.tables.sheets.numerals import Floats

Columns = Mapping[str, Values]
Fit = NumberColumn | DateColumn | CategoryColumn
ResultT = TypeVar("ResultT")

# A column is left out if its commonest categories cover less than this share of its values.
_LEAST_COVERAGE = 0.05
_DATES_TO_FIT_ON = 50_000
_ROWS_AT_ONCE = 1 << 15
_MOST_THREADS = 4
_MOST_FAULTS_SHOWN = 20


def each_column(work: Mapping[str, Callable[[], ResultT]]) -> dict[str, ResultT]:
    """Several at a time. What is refused is listed for all columns at once."""

    def attempt(name: str) -> ResultT | BadInput:
        try:
            return work[name]()
        except BadInput as error:
            return error

    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        results = dict(zip(work, pool.map(attempt, work), strict=True))
    if faults := [str(result) for result in results.values() if isinstance(result, BadInput)]:
        more = len(faults) - _MOST_FAULTS_SHOWN
        rest = [f"{more:,} more column(s) have faults."] if more > 0 else []
        raise BadInput("\n".join(faults[:_MOST_FAULTS_SHOWN] + rest))
    return {name: result for name, result in results.items() if not isinstance(result, BadInput)}


def fit_numbers(name: str, values: Floats) -> NumberColumn | str:
    """What the training rows' `values` say about a column, or why it is of no use."""
    gaps = bool(np.isnan(values.min()))
    known = values[~np.isnan(values)] if gaps else values
    if not len(known):
        return "empty"
    constant = known.min() == known.max()
    if constant and not gaps:
        return "constant"
    mean, std = float(known.mean()), 1.0 if constant else float(known.std()) or 1.0
    return NumberColumn(name=name, mean=mean, std=std, gaps=gaps)


def with_sizes(fit: NumberColumn, values: Floats) -> NumberColumn:
    sizes = np.abs(values)
    if not len(sizes := sizes[sizes > 0]):
        return fit
    return fit.model_copy(update={"sizes": [float(sizes.min()), float(sizes.max())]})


def fit_dates(name: str, values: Dates, rows: Indices) -> DateColumn | str:
    seconds = values.seconds[rows]
    if isinstance(time := fit_numbers("time", seconds), str):
        return time
    known = seconds[~np.isnan(seconds)]
    days = np.ptp(known) / DAY
    if len(known) > _DATES_TO_FIT_ON:
        known = np.random.RandomState(0).choice(known, _DATES_TO_FIT_ON)
    fits = [
        fit_numbers(part, compute(known))
        for part, (compute, least) in PARTS.items()
        if part != "time" and days >= least
    ]
    parts = [time, *(fit for fit in fits if not isinstance(fit, str))]
    return DateColumn(name=name, order=values.order, counting=values.counting, parts=parts)


def fit_categories(name: str, values: Categories, rows: Indices, most: int) -> CategoryColumn | str:
    counts = np.bincount(values.codes[rows], minlength=len(values.keys))
    if counts.max() == len(rows):
        return "constant" if values.keys[counts.argmax()].as_py() else "empty"
    repeated = pa.table({"key": values.keys, "count": counts}).filter(counts > 1)
    kept = repeated.sort_by([("count", "descending"), ("key", "ascending")])[:most].to_pydict()
    covered = dict(zip(kept["key"], kept["count"], strict=True))
    gaps = covered.pop("", 0)
    if sum(covered.values()) < _LEAST_COVERAGE * (len(rows) - gaps):
        return TOO_MANY
    return CategoryColumn(name=name, categories=sorted(kept["key"]))


def read_columns(cells: Cells, inputs: FittedColumns) -> Columns:
    for name in inputs.names:
        cells.sheet.position(name)
    work: dict[str, Callable[[], Values]] = {
        **{c.name: partial(cells.numbers, c.name) for c in inputs.numbers},
        **{c.name: partial(cells.dates, c.name, c.order, c.counting) for c in inputs.dates},
        **{c.name: partial(cells.categories, c.name) for c in inputs.categories},
    }
    return each_column(work)


def encode(columns: Columns, inputs: FittedColumns, rows: NDArray[np.float32]) -> None:
    """Fills `rows` with the compact form that `TableInputs.expand` takes."""
    places, start = [], inputs.number_width
    for column in inputs.categories:
        found = columns[column.name]
        assert isinstance(found, Categories)
        positions = Categories(found.keys, np.arange(len(found.keys), dtype=np.int32)).numbered(
            column.categories
        )
        places.append((np.where(positions < 0, -1, positions + start), found.codes))
        start += len(column.categories)

    def fill(first: int) -> None:
        part = slice(first, first + _ROWS_AT_ONCE)
        encoded: list[NDArray[Any]] = []
        for fit, values in zip(inputs.measures, _measures(columns, inputs, part), strict=True):
            scaled, gaps = ((values - fit.mean) / fit.std).astype(np.float32), np.isnan(values)
            scaled[gaps] = 0
            encoded += [scaled, gaps] if fit.gaps else [scaled]
        encoded += [place[codes[part]] for place, codes in places]
        rows[part] = np.array(encoded, np.float32).T

    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        list(pool.map(fill, range(0, len(rows), _ROWS_AT_ONCE)))


def _measures(columns: Columns, inputs: FittedColumns, rows: slice) -> Sequence[Floats]:
    measures = [np.asarray(columns[column.name])[rows] for column in inputs.numbers]
    for column in inputs.dates:
        dates = columns[column.name]
        assert isinstance(dates, Dates)
        measures += [PARTS[part.name][0](dates.seconds[rows]) for part in column.parts]
    return measures


def doubts(columns: Columns, rows: NDArray[np.float32], inputs: FittedColumns) -> list[str]:
    """Remarks on how a file to test or predict on differs from the training file."""
    unbounded = (fit for fit in inputs.numbers if not fit.sizes)
    scales = [_other_scale(columns, fit) for fit in unbounded]
    return [*_unknown_categories(rows, inputs), *filter(None, scales)]


def _unknown_categories(rows: NDArray[np.float32], inputs: FittedColumns) -> list[str]:
    counts = (rows[:, inputs.number_width :] < 0).sum(0)
    found = [f"{c.name} ({n:,})" for c, n in zip(inputs.categories, counts, strict=True) if n]
    remark = f"Cells of a rare or unseen category, read as none of the known: {listed(found)}."
    return [remark] if found else []


def require_same_units(columns: Columns, inputs: FittedColumns, source: str, words: str) -> None:
    """The `words` would let any pass. Without `sizes`, a rare 1 among zeros would be refused."""
    for fit in inputs.numbers:
        if fit.sizes and (problem := _other_scale(columns, fit)):
            raise BadInput(f"{source}: {problem} If it is, add {words}.")


def _other_scale(columns: Columns, fit: NumberColumn) -> str | None:
    """A column may seem to have another unit, as 12 has where 12% was learnt."""
    values = np.asarray(columns[fit.name])
    if not len(values := values[np.abs(values) > 0]):
        return None
    sizes, (least, greatest) = np.abs(values), fit.sizes or (np.inf, 0)
    huge = (sizes > 2 * greatest) & (np.abs(values - fit.mean) > 10 * fit.std)
    tiny = (sizes < min(least / 2, abs(fit.mean) / 20)) & (abs(fit.mean) > fit.std)
    if (huge | tiny).mean() <= 0.5:
        return None
    return (
        f"'{fit.name}' is about {np.median(values):.3g} here, and was about {fit.mean:.3g} in "
        "training. Is it in the same unit? 12% is read as 0.12."
    )
