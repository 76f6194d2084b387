"""The rows of a table that have a label, with their targets and their splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.dataset import DataInfo
from orchestrator.data.in_memory import Parts, split_rows
from orchestrator.data.remarks import ALL_WRONG, listed
from orchestrator.errors import BadInput
from orchestrator.tables.columns import labels
from orchestrator.tables.columns.cells import Categories, Cells
from orchestrator.tables.columns.dates import Dates
from orchestrator.tables.columns.fitted import Spelling
from orchestrator.tables.columns.options import LabelledTable
from orchestrator.tables.sheets.numerals import Floats
from orchestrator.tables.sheets.sheet import Sheet, folded
from orchestrator.tables.sheets.sources import read_sheet

_TASKS = ("classification", "regression")
_FILE_KEYS = ("encoding", "delimiter", "sheet", "columns", "quotes")


def read_spelt(path: Path, names: Sequence[str], spelling: Spelling, **wanted: Any) -> Sheet:
    given = {key: getattr(spelling, key) for key in _FILE_KEYS}
    return read_sheet(path, names, **given, **wanted)


@dataclass
class LabelledRows:
    """`sheets` and `targets` are by source: `train`, and `test` once it is added."""

    options: LabelledTable
    # Columns that the files should have besides the label.
    needed: Sequence[str]
    spelling: Spelling
    task: str | None
    # None for regression, whose targets are N,1 floats.
    classes: list[str] | None
    sheets: dict[str, Sheet] = field(default_factory=dict)
    targets: dict[str, NDArray[Any]] = field(default_factory=dict)
    # The training file's `groups` or `times`, as `split_rows` takes them.
    keys: dict[str, NDArray[Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    _headings: Sequence[str] = ()

    @classmethod
    def of(
        cls, options: LabelledTable, needed: Sequence[str], fitted: DataInfo | None
    ) -> "LabelledRows":
        """`fitted` is a model of this kind of data, whose task and classes then hold."""
        task, classes = options.task, fitted.classes if fitted else None
        if task not in _TASKS and fitted and (classes or fitted.preprocessing.label):
            task = "classification" if classes else "regression"
        return cls(options, needed, options.spelling(), task, classes)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {f"{source}_y": y for source, y in self.targets.items()} | self.keys

    @property
    def rows(self) -> Parts:
        return split_rows(self.options, self.arrays, stratify=self.classes is not None)

    @property
    def _label(self) -> str:
        return self.options.label or ""

    def add(self, source: str) -> Cells:
        """Reads `data.path` for `train`, or `data.test_path` for `test`."""
        options, training = self.options, source == "train"
        key = "path" if training else "test_path"
        names = [self._label, *self.needed] if self._label else self.needed
        sheet = read_spelt(
            Path(getattr(options, key)),
            names,
            self.spelling,
            version=options.version,
            strict=training,
            headings=None if training else self._headings,
        )
        self._headings = sheet.headings
        if not self._label:
            found = listed(sheet.names, 30)
            raise BadInput(f"data.label: name the column to predict. {sheet.source} has: {found}.")
        if len(sheet.namesakes(self._label, "data.label")) > 1:
            raise BadInput(
                f"data.label: {sheet.source} has several columns named '{self._label}'. Rename "
                "one, or give every column a name of its own in data.columns."
            )
        self.remarks += sheet.remarks
        cells, values = self._with_labels(Cells(sheet, self.spelling), f"data.{key}")
        targets = self._targets(cells, values, training)
        if self.classes and (targets < 0).any():
            self._review_new_classes(cells, targets < 0)
            cells, targets = cells.only(targets >= 0), targets[targets >= 0]
        if training and options.group:
            self.keys["groups"] = self._groups(cells, options.group)
        if training and options.time:
            self.keys["times"] = self._times(cells, options.time)
        self.sheets[source], self.targets[source] = cells.sheet, targets
        return cells

    def _with_labels(self, cells: Cells, key: str) -> tuple[Cells, Floats | Categories]:
        values, sheet = self._labels(cells), cells.sheet
        keep = labels.labelled(values)
        if keep.all():
            return cells, values
        if not keep.any():
            raise BadInput(
                f"{key}: no row of {sheet.source} has a value in the column '{self._label}'."
            )
        written = sheet.strings(self._label).filter(~keep).fill_null("").unique().to_pylist()
        if "NA" in written and self._may_be_a_code(values):
            raise BadInput(
                f"{key}: in the column '{self._label}' of {sheet.source}, NA may be a gap or a "
                "class like the others. Say which, with data.missing=[NA] or data.missing=[]."
            )
        self.remarks.append(
            f"{key}: {len(keep) - keep.sum():,} row(s) have no label and are left out, first "
            f"{sheet.place(int(keep.argmin()))}. They hold {listed(list(map(repr, written)), 4)}. "
            "data.missing lists what counts as none."
        )
        cells = cells.only(keep)
        return cells, self._labels(cells)

    def _may_be_a_code(self, values: Floats | Categories) -> bool:
        """Among EU and AS, the default's NA would take a whole class away."""
        unstated = self.options.missing == LabelledTable.model_fields["missing"].default
        if self.options.version < 3 or not unstated or not isinstance(values, Categories):
            return False
        return all(len(key) == 2 and key.isalpha() for key in values.keys.to_pylist() if key)

    def _labels(self, cells: Cells) -> Floats | Categories:
        if self.task == "regression":
            return cells.numbers(self._label)
        worded = self.classes and not all(map(labels.is_numeral, self.classes))
        if worded or folded(self._label) in map(folded, getattr(self.options, "categorical", ())):
            return cells.categories(self._label)
        values = cells.numbers_or_categories(self._label)
        if isinstance(values, Categories) or cells.first_rules or self.classes:
            return values
        coded = labels.spelt_as_codes(cells, self._label, values, self.task)
        return cells.categories(self._label) if coded else values

    def _targets(self, cells: Cells, values: Floats | Categories, training: bool) -> NDArray[Any]:
        if self.task not in _TASKS:
            self.task, reason = labels.choose_task(values)
            other = _TASKS[self.task == "classification"]
            choice = "" if isinstance(values, Categories) else f" To change that, add task={other}."
            self.remarks.append(f"Task: {self.task} of '{self._label}', since {reason}.{choice}")
        if self.task == "regression":
            self.classes = None
            return np.asarray(values)[:, None]
        found = labels.Classes(cells, self._label, values)
        if found.respelled:
            self.remarks.append(
                f"Labels are read alike: {listed(found.respelled, 4)}. data.match_case=true "
                "tells them apart."
            )
        if self.classes is None:
            self._review(found, cells)
        if self.classes is None or (training and not found.all_among(self.classes)):
            self.classes = found.names
        return found.targets(self.classes)

    def _review(self, found: labels.Classes, cells: Cells) -> None:
        names, counts, sheet = found.names, np.bincount(found.codes), cells.sheet
        if len(names) < 2:
            raise BadInput(f"data.label: every row of {sheet.source} has the class '{names[0]}'.")
        if len(names) > max(0.8 * len(sheet), 10) and not cells.first_rules:
            raise found.too_many(len(names), len(sheet))
        sizes = [f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)]
        self.remarks.append(f"Classes: {listed(sizes)}.")
        if len(lone := np.flatnonzero(counts[found.codes] == 1)):
            shown = [f"'{names[found.codes[row]]}' on {sheet.place(row)}" for row in lone[:3]]
            self.remarks.append(f"{len(lone):,} class(es) occur only once: {listed(shown)}.")

    def _review_new_classes(self, cells: Cells, new: NDArray[np.bool_]) -> None:
        row, texts = int(new.argmax()), cells.texts(self._label)
        problem = (
            f"{cells.sheet.at(row, self._label)}: '{texts[row]}' is no class of the training data"
        )
        if new.all():
            raise BadInput(f"{problem}, nor is any other. Those are {listed(self.classes or [])}.")
        if self.options.version > 2:
            raise BadInput(
                f"data.test_path: {problem}, so {new.sum():,} of its {len(new):,} rows cannot be "
                "scored. Correct them, or give training rows of that class. If it stands for no "
                "label, add it to data.missing."
            )
        self.doubts.append(
            f"{problem}. {new.sum():,} such row(s) of {len(new):,} are left out of the test "
            f"scores, and {ALL_WRONG}"
        )
        self.remarks.append(self.doubts[-1])

    def _groups(self, cells: Cells, name: str) -> NDArray[Any]:
        self._require_one_value(cells, name, "data.group")
        found = cells.categories(name)
        self._require_in_every_row(cells, name, ~labels.labelled(found), "data.group")
        self.remarks.append(
            f"Split: each of the {len(found.keys):,} values of '{name}' stays whole."
        )
        return found.codes

    def _times(self, cells: Cells, name: str) -> NDArray[Any]:
        self._require_one_value(cells, name, "data.time")
        found = cells.numbers_or_dates(name, ignorable=False)
        found = cells.dates(name) if found is None else found  # It names the first odd cell.
        times = found.seconds if isinstance(found, Dates) else found
        self._require_in_every_row(cells, name, np.isnan(times), "data.time")
        self.remarks.append(f"Split: validation follows training in '{name}'.")
        return times

    def _require_one_value(self, cells: Cells, name: str, key: str) -> None:
        cells.sheet.position(name, key)
        if cells.sheet.chunks(name).type.num_fields:
            raise BadInput(f"{key}: '{name}' holds lists, but each row needs one value there.")

    def _require_in_every_row(self, cells: Cells, name: str, gaps: NDArray[Any], key: str) -> None:
        if gaps.any():
            raise BadInput(
                f"{key}: {cells.sheet.at(int(gaps.argmax()), name)} is empty, so the row has no "
                f"side of the split. Fill in or remove the {gaps.sum():,} such row(s)."
            )


def read_classes(
    sheet: Sheet, name: str, version: int, remarks: list[str]
) -> tuple[Sheet, list[str]]:
    """The rows that have a class in that column, and the class of each as it is mostly spelt."""
    sheet.position(name, "data.label")
    plain = Spelling(missing=[], decimal=None, match_case=False, habits={})
    cells = Cells(sheet, plain.model_copy(update={"version": 3}) if version > 2 else plain)
    keep = labels.labelled(cells.categories(name))
    remarks += sheet.remarks
    if not keep.all():
        remarks.append(f"{sheet.source}: {(~keep).sum():,} row(s) have no label and are left out.")
    cells = cells.only(keep)
    found = labels.Classes(cells, name, cells.categories(name))
    return cells.sheet, [found.names[code] for code in found.codes]
