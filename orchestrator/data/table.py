"""A CSV, TSV or Parquet file with a label column."""

import functools
import logging
import os
from pathlib import Path
from typing import Literal

from pydantic import Field

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset
from orchestrator.data.in_memory import ArraySplit, split_rows
from orchestrator.data.table_inputs import TableInputs
from orchestrator.errors import BadInput
from orchestrator.schema import Text

_log = logging.getLogger(__name__)


@DATASETS.register("table")
class TableData(DataConfig):
    test_path: Text | None = None
    label: Text | None = None
    # Follows task.name. Unless it is classification or regression, the labels decide.
    task: str | None = None
    # Columns whose kind is not left to their cells.
    numeric: list[Text] = []
    categorical: list[Text] = []
    ignore: list[Text] = []
    max_categories: int = Field(default=100, ge=1, le=10_000)
    missing: list[Text] = ["NA", "N/A", "#N/A", "NaN", "NULL", "?"]
    decimal: Literal["point", "comma"] | None = None
    match_case: bool = False

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        decoded = self._decode(fitted)
        _tell(decoded.fingerprint, "\n".join(decoded.remarks))
        info, arrays = DataInfo.parse(decoded.notes), decoded.arrays
        inputs = info.preprocessing
        assert isinstance(inputs, TableInputs)
        splits = {
            name: ArraySplit(
                arrays[f"{source}_x"],
                arrays[f"{source}_y"],
                rows,
                label=inputs.label,
                expand=inputs.expand,
            )
            for name, (source, rows) in split_rows(self, arrays, info.classes is not None).items()
        }
        return Dataset(
            info, splits["train"], splits["val"], splits.get("test"), decoded.fingerprint
        )

    def _decode(self, fitted: DataInfo | None) -> Decoded:
        path = _file(self.path, "path")
        test_path = _file(self.test_path, "test_path") if self.test_path else None

        def read() -> Decoded:
            from orchestrator.data.sheets.decoding import Decoder
            from orchestrator.data.sheets.sheet import listed
            from orchestrator.data.sheets.sources import read_sheet

            if not self.label:
                names = listed(read_sheet(path, ()).names, 30)
                raise BadInput(f"data.label: name the column to predict. {path} has: {names}.")
            return Decoder(self, self.label, fitted).decode(path, test_path)

        identity = self.to_tree(), fitted and fitted.to_tree()
        return decode_once(identity, [path, test_path or path], read)


def _file(given: str | None, key: str) -> Path:
    if given is None:
        raise BadInput("data.path: give a CSV, TSV or Parquet file.")
    if not Path(given).is_file():
        found = "is a folder" if Path(given).is_dir() else "does not exist"
        raise BadInput(f"data.{key}: {given} {found}. Give a CSV, TSV or Parquet file.")
    return Path(given)


@functools.lru_cache(maxsize=1)
def _tell(fingerprint: str, remarks: str) -> None:
    """Once, though a command loads its data several times, and so does each Ray worker."""
    if remarks and "RAY_RAYLET_PID" not in os.environ:
        _log.warning("%s", remarks)
