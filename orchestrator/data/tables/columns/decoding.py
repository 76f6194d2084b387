"""From the files of `data=table` to arrays, their preprocessing, and remarks on what was chosen."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import DataInfo
from orchestrator.data.in_memory import split_rows
from orchestrator.data.preprocessing import LabelScale
from orchestrator.data.splitting import Indices
from orchestrator.data.tables.columns import features
from orchestrator.data.tables.columns.cells import Categories, Cells
from orchestrator.data.tables.columns.fitted import (
    CategoryColumn,
    NumberColumn,
    Spelling,
    TableOptions,
)
from orchestrator.data.tables.columns.inputs import TableInputs
from orchestrator.data.tables.columns.labels import Classes, choose_task, labelled
from orchestrator.data.tables.columns.numerals import Floats
from orchestrator.data.tables.sheets.sheet import listed
from orchestrator.data.tables.sheets.sources import read_sheet
from orchestrator.errors import BadInput


class Decoder:
    """`fitted` is a model of a table, whose columns and classes then hold."""

    def __init__(self, config: TableOptions, label: str, fitted: DataInfo | None) -> None:
        self._config, self._label = config, label
        inputs = fitted.preprocessing if fitted else None
        self._fitted = inputs if isinstance(inputs, TableInputs) else None
        self._classes = fitted.classes if fitted and self._fitted else None
        self._spelling = Spelling(
            missing=config.missing,
            decimal=config.decimal,
            match_case=config.match_case,
            encoding=config.encoding,
            habits=self._fitted.spelling.habits if self._fitted else {},
        )
        self._task = config.task
        knows_label = self._fitted and (self._classes or self._fitted.label)
        if self._task not in ("classification", "regression") and knows_label:
            self._task = "classification" if self._classes else "regression"
        self._remarks: list[str] = []

    def decode(self, path: Path, test_path: Path | None) -> Decoded:
        cells, labels = self._open(path, "data.path")
        arrays = {"train_y": self._targets(cells, labels, training=True)}
        rows = split_rows(self._config, arrays, stratify=self._classes is not None)["train"][1]
        if inputs := self._fitted:
            if cells.sheet.position(self._label) in map(cells.sheet.position, inputs.names):
                raise BadInput(f"data.label: '{self._label}' is one of this model's inputs.")
            columns = features.read_columns(cells, inputs)
        else:
            inputs, columns = self._fit(cells, rows)
        arrays["train_x"] = features.encode(columns, inputs)
        scale = None
        if self._classes is None:
            scale = LabelScale.fit(arrays["train_y"][rows], inputs.label, self._label)
        inputs = inputs.model_copy(update={"label": scale})
        del cells, columns

        if test_path:
            self._spelling = self._spelling.model_copy(update={"habits": inputs.spelling.habits})
            cells, labels = self._open(test_path, "data.test_path")
            arrays["test_y"] = self._targets(cells, labels, training=False)
            arrays["test_x"] = features.encode(features.read_columns(cells, inputs), inputs)
            unknown = features.unknown_categories(arrays["test_x"], inputs)
            self._remarks += [f"data.test_path: {remark}" for remark in unknown]
        info = DataInfo(input_shape=[inputs.width], classes=self._classes, preprocessing=inputs)
        return Decoded(arrays, info.to_tree(), remarks=self._remarks)

    def _open(self, path: Path, key: str) -> tuple[Cells, Floats | Categories]:
        """The rows that have a label, and their labels."""
        expected = [self._label, *(self._fitted.names if self._fitted else ())]
        sheet = read_sheet(path, expected, self._config.encoding)
        sheet.position(self._label, "data.label")
        self._remarks += sheet.remarks
        cells = Cells(sheet, self._spelling)
        labels = self._labels(cells)
        keep = labelled(labels)
        if keep.all():
            return cells, labels
        if not keep.any():
            raise BadInput(f"{key}: no row of {path} has a value in the column '{self._label}'.")
        self._remarks.append(
            f"{key}: {len(keep) - keep.sum():,} row(s) have no label and are left out, first "
            f"{sheet.place(int(keep.argmin()))}. data.missing lists what counts as none."
        )
        cells = Cells(sheet.only(keep), self._spelling)
        return cells, self._labels(cells)

    def _labels(self, cells: Cells) -> Floats | Categories:
        if self._task == "regression":
            return cells.numbers(self._label)
        worded = self._classes and not all(map(_is_numeral, self._classes))
        if worded or self._label.casefold() in map(str.casefold, self._config.categorical):
            return cells.categories(self._label)
        return cells.numbers_or_categories(self._label)

    def _targets(self, cells: Cells, labels: Floats | Categories, training: bool) -> NDArray[Any]:
        if self._task not in ("classification", "regression"):
            self._task, reason = choose_task(labels)
            other = "regression" if self._task == "classification" else "classification"
            choice = "" if isinstance(labels, Categories) else f" To change that, add task={other}."
            self._remarks.append(f"Task: {self._task} of '{self._label}', since {reason}.{choice}")
        if self._task == "regression":
            self._classes = None
            return np.asarray(labels)[:, None]
        found = Classes(cells, self._label, labels)
        if found.respelled:
            self._remarks.append(
                f"Labels are read alike: {listed(found.respelled, 4)}. data.match_case=true "
                "tells letter cases apart."
            )
        if self._classes is None and len(found.names) < 2:
            raise BadInput(
                f"data.label: every row of {cells.sheet.source} has the class '{found.names[0]}'."
            )
        if self._classes is None or (training and not found.all_among(self._classes)):
            self._classes = found.names
        return found.targets(self._classes)

    def _fit(self, cells: Cells, rows: Indices) -> tuple[TableInputs, features.Columns]:
        config, sheet = self._config, cells.sheet
        ignore, numeric, categorical = (
            {sheet.position(name, f"data.{key}") for name in getattr(config, key)}
            for key in ("ignore", "numeric", "categorical")
        )
        ignore.add(sheet.position(self._label))
        columns = {}
        fits: dict[str, NumberColumn | CategoryColumn | str] = {}
        for position, name in enumerate(sheet.names):
            if position in ignore or not name:
                continue
            read = cells.categories if position in categorical else cells.numbers_or_categories
            values = cells.numbers(name) if position in numeric else read(name)
            if position not in numeric and features.is_identifier(name, values):
                fits[name] = "an identifier"
            else:
                fits[name] = features.fit_column(name, values, rows, config.max_categories)
            if not isinstance(fits[name], str):
                columns[name] = values
        inputs = TableInputs(
            spelling=self._spelling.model_copy(update={"habits": cells.habits}),
            numbers=[fit for fit in fits.values() if isinstance(fit, NumberColumn)],
            categories=[fit for fit in fits.values() if isinstance(fit, CategoryColumn)],
        )
        unused = [f"{name} ({why})" for name, why in fits.items() if isinstance(why, str)]
        groups = {
            "Numbers": [column.name for column in inputs.numbers],
            "Categories": [f"{c.name} ({len(c.categories)})" for c in inputs.categories],
            "Left out": unused + ["a column with no name"] * ("" in sheet.names),
        }
        remarks = [f"{group}: {listed(names)}." for group, names in groups.items() if names]
        if not columns:
            raise BadInput(" ".join([f"{sheet.source} has no column to learn from.", *remarks]))
        self._remarks += remarks
        return inputs, columns


def _is_numeral(text: str) -> bool:
    try:
        return np.format_float_positional(float(text), trim="-") == text
    except ValueError:
        return False
