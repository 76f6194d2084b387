"""From the files of `data=table` to arrays, their preprocessing, and what was understood."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import Allocate, Decoded
from orchestrator.data.dataset import DataInfo
from orchestrator.data.preprocessing import LabelScale
from orchestrator.data.remarks import listed
from orchestrator.data.splitting import Indices
from orchestrator.errors import BadInput
from orchestrator.tables.columns import features, roles
from orchestrator.tables.columns.cells import Categories, Cells, Values
from orchestrator.tables.columns.dates import Dates
from orchestrator.tables.columns.fitted import CategoryColumn, DateColumn, NumberColumn
from orchestrator.tables.columns.inputs import TableInputs
from orchestrator.tables.columns.labelled import LabelledRows
from orchestrator.tables.columns.options import TableOptions
from orchestrator.tables.sheets.numerals import Floats


def decode(config: TableOptions, fitted: DataInfo | None, allocate: Allocate) -> Decoded:
    """If `fitted` is a model of a table, its columns and classes hold."""
    known = fitted.preprocessing if fitted else None
    inputs = known if isinstance(known, TableInputs) else None
    table = LabelledRows.of(config, inputs.names if inputs else (), fitted if inputs else None)
    if inputs:
        learnt = inputs.spelling.model_dump(include={"habits", "units"})
        table.spelling = table.spelling.model_copy(
            update=learnt | {"version": inputs.spelling.version}
        )
    cells, label = table.add("train"), str(config.label)
    rows, described = table.rows["train"][1], []
    if inputs:
        if cells.sheet.position(label) in map(cells.sheet.position, inputs.names):
            raise BadInput(f"data.label: '{label}' is one of this model's inputs.")
        columns = features.read_columns(cells, inputs)
        table.remarks += _note_doubts(config, table, columns, rows)
    else:
        fitter = _Fitter(config, cells, rows, table)
        inputs, columns, described = fitter.inputs(), fitter.columns(), fitter.described()
        del fitter
    del cells, table.sheets["train"]
    pa.default_memory_pool().release_unused()
    scale = None
    if table.classes is None:
        scale = LabelScale.fit(table.targets["train"][rows], inputs.label, label)
    inputs = inputs.model_copy(update={"label": scale})

    arrays, width = {}, inputs.number_width + len(inputs.categories)
    arrays["train_x"] = allocate("train_x", (len(table.targets["train"]), width), np.float32)
    features.encode(columns, inputs, arrays["train_x"])
    del columns
    if config.test_path:
        learnt = inputs.spelling.model_dump(include={"habits", "units"})
        table.spelling, table.needed = table.spelling.model_copy(update=learnt), inputs.names
        columns = features.read_columns(table.add("test"), inputs)
        arrays["test_x"] = allocate("test_x", (len(table.targets["test"]), width), np.float32)
        features.encode(columns, inputs, arrays["test_x"])
        if not config.extrapolate:
            features.require_same_units(columns, inputs, config.test_path, "data.extrapolate=true")
        doubts = features.doubts(columns, arrays["test_x"], inputs)
        table.remarks += [f"data.test_path: {remark}" for remark in doubts]
    info = DataInfo(input_shape=[inputs.width], classes=table.classes, preprocessing=inputs)
    told: dict[str, Any] = {"remarks": table.remarks, "columns": described, "doubts": table.doubts}
    return Decoded(arrays | table.arrays, info.to_tree(), **told)


def _note_doubts(
    config: TableOptions, table: LabelledRows, columns: features.Columns, rows: Indices
) -> list[str]:
    """Why scores may flatter. Only the user knows what a prediction will have to go by."""
    leaks, doubts = roles.Leaks(table.targets["train"], rows), table.doubts
    split_at_random = not (config.group or config.time)
    for name, values in columns.items():
        if isinstance(values, Dates):
            steps = np.diff(values.seconds)
            if split_at_random and ((steps >= 0).all() or (steps <= 0).all()):
                split_at_random = False
                doubts.append(
                    f"The rows are in order of '{name}', and validation rows are drawn from "
                    f"all over. To score a forecast, add \"data.time='{name}'\"."
                )
        elif leaks.by(values):
            doubts.append(
                f"Warning: '{name}' alone gives the label away. If it is not known when you "
                f"predict, add \"data.ignore=['{name}']\"."
            )
        elif (
            split_at_random
            and isinstance(values, Categories)
            and roles.names_subjects(name, values)
        ):
            doubts.append(
                f"Rows share a value of '{name}'. To score on values that training has not "
                f"seen, add \"data.group='{name}'\"."
            )
    return doubts


@dataclass(frozen=True)
class _Column:
    # Or why it is left out.
    fit: features.Fit | str
    values: Values | None = None
    # It is left out for how its numbers look, and its name does not confirm that.
    may_be_measure: bool = False


class _Fitter:
    """Decides what each column of the training file is, and fits it on the training `rows`."""

    def __init__(
        self, config: TableOptions, cells: Cells, rows: Indices, table: LabelledRows
    ) -> None:
        self._config, self._cells, self._rows, self._table = config, cells, rows, table
        sheet = cells.sheet
        ignore, self._numeric, self._categorical = (
            {
                sheet.names[n]
                for name in getattr(config, key)
                for n in sheet.namesakes(name, f"data.{key}")
            }
            for key in ("ignore", "numeric", "categorical")
        )
        self._stated = dict.fromkeys(ignore, "data.ignore")
        if config.group and (group := sheet.names[sheet.position(config.group)]) not in {
            *self._numeric,
            *self._categorical,
        }:
            self._stated[group] = "data.group"
        self._label = sheet.names[sheet.position(str(config.label))]
        names = [name for name in sheet.names if name not in ("", self._label, *self._stated)]
        cells.sample  # noqa: B018  Drawn once, before the threads ask for it.
        self._found = features.each_column({name: partial(self._column, name) for name in names})
        if all(isinstance(column.fit, str) for column in self._found.values()):
            # Beside no other column, a counter is the axis of a series.
            counters = [name for name, column in self._found.items() if column.fit == roles.COUNTER]
            self._numeric.update(counters[:1])
            self._found |= {name: self._column(name) for name in counters[:1]}
            table.remarks += [
                f"'{name}' only counts the rows, yet no other column is left."
                for name in counters[:1]
            ]

    def _column(self, name: str) -> _Column:
        cells, rows = self._cells, self._rows
        if pa.types.is_nested(cells.sheet.chunks(name).type):
            return _Column("lists of values")
        if name in self._categorical:
            return self._categories(name)
        values = cells.numbers(name) if name in self._numeric else cells.numbers_or_dates(name)
        if isinstance(values, Dates):
            return _Column(features.fit_dates(name, values, rows), values)
        if values is None:
            why = None if cells.first_rules else roles.why_no_category(cells.sample.texts(name))
            return _Column(why) if why else self._categories(name)
        if name not in self._numeric:
            if why := self._why_no_measure(name, values):
                return _Column(why, may_be_measure=not roles.named_as_identifier(name))
            if not cells.first_rules and roles.is_code(name, values):
                return self._categories(name)
        fit = features.fit_numbers(name, values[rows])
        if isinstance(fit, NumberColumn) and not cells.guesses:
            fit = features.with_sizes(fit, values[rows])
        return _Column(fit, values)

    def _why_no_measure(self, name: str, values: Floats) -> str | None:
        if self._cells.first_rules:
            return roles.IDENTIFIER if roles.is_first_identifier(name, values) else None
        if self._cells.guesses:
            return roles.why_no_measure(name, values)
        return roles.IDENTIFIER if roles.is_identifier(name, values) else None

    def _categories(self, name: str) -> _Column:
        values = self._cells.categories(name)
        return _Column(
            features.fit_categories(name, values, self._rows, self._config.max_categories), values
        )

    def _fits(self, kind: type) -> list[Any]:
        return [column.fit for column in self._found.values() if isinstance(column.fit, kind)]

    def columns(self) -> features.Columns:
        used = ((name, c.values) for name, c in self._found.items() if not isinstance(c.fit, str))
        return {name: values for name, values in used if values is not None}

    def inputs(self) -> TableInputs:
        inputs = TableInputs(
            spelling=self._cells.learnt(),
            numbers=self._fits(NumberColumn),
            dates=self._fits(DateColumn),
            categories=self._fits(CategoryColumn),
        )
        sheet = self._cells.sheet
        unused = [f"{name} ({c.fit})" for name, c in self._found.items() if isinstance(c.fit, str)]
        groups = {
            "Numbers": [column.name for column in inputs.numbers],
            "Dates": [
                f"{c.name} ({c.order.replace('_', ' ')})" if c.order else c.name
                for c in inputs.dates
            ],
            "Categories": [f"{c.name} ({len(c.categories)})" for c in inputs.categories],
            "Left out": [*unused, "a column with no name"] if "" in sheet.names else unused,
        }
        remarks = [f"{group}: {listed(names)}." for group, names in groups.items() if names]
        remarks += self._advice()
        if not inputs.names:
            raise BadInput(" ".join([f"{sheet.source} has no column to learn from.", *remarks]))
        self._table.remarks += remarks
        return inputs

    def _advice(self) -> list[str]:
        advice = []
        for name, column in self._found.items():
            if column.fit == roles.FREE_TEXT:
                advice.append(
                    f"To learn from the text in '{name}', use +exp=finetune_text "
                    f"\"data.text='{name}'\"."
                )
            elif column.may_be_measure:
                advice.append(f"If '{name}' is a measure, add \"data.numeric=['{name}']\".")
        columns = self.columns()
        self._refuse_row_numbers(columns)
        return advice + _note_doubts(self._config, self._table, columns, self._rows)

    def _refuse_row_numbers(self, columns: features.Columns) -> None:
        if self._cells.guesses or not self._table.classes or len(columns) < 2:
            return
        leaks = roles.Leaks(self._table.targets["train"], self._rows)
        for name, values in columns.items():
            stated = name in self._numeric or roles.names_time(name)
            if stated or isinstance(values, Dates | Categories):
                continue
            if leaks.by(values) and roles.counts_rows(values):
                raise BadInput(
                    f"{self._cells.sheet.source} is sorted by class, and '{name}' counts its rows. "
                    f"If it only numbers them, add \"data.ignore=['{name}']\". If it is a measure, "
                    f"add \"data.numeric=['{name}']\"."
                )

    def described(self) -> list[dict[str, str]]:
        """For `check`."""
        sample, described = self._cells.sample, []
        for name in filter(None, sample.sheet.names):
            column = self._found.get(name, _Column(self._stated.get(name, "")))
            kind, note = ("label", "") if name == self._label else self._kind(name, column)
            cells = sample.sheet.column(name).drop_null()
            example = " ".join(str(cells[0].as_py()).split())[:40] if len(cells) else ""
            described.append({"column": name, "kind": kind, "example": example, "note": note})
        return described

    def _kind(self, name: str, column: _Column) -> tuple[str, str]:
        fit, values = column.fit, column.values
        if isinstance(fit, str):
            return "left out", fit
        if isinstance(fit, DateColumn):
            parts = dict.fromkeys(part.name.partition("_")[0] for part in fit.parts)
            return "date", ", ".join(parts) + (
                f"; {fit.order.replace('_', ' ')}" if fit.order else ""
            )
        if isinstance(fit, CategoryColumn):
            assert isinstance(values, Categories)
            rare = len(values.keys) - len(fit.categories)
            more = f", {rare:,} more too rare" if rare else ""
            return "category", f"{len(fit.categories)} values{more}"
        numbers, unit = np.asarray(values), self._cells.learnt().units.get(name, "")
        note = f"{np.fmin.reduce(numbers):g} to {np.fmax.reduce(numbers):g} {unit}".strip()
        return "number", note + (f", {np.isnan(numbers).sum():,} gaps" if fit.gaps else "")
