"""A CSV, TSV or Parquet file with a label column."""

from pathlib import Path

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, DataInfo, Dataset, Origin
from orchestrator.data.in_memory import dataset_of, split_rows
from orchestrator.data.remarks import tell
from orchestrator.data.tables.columns.fitted import TableOptions
from orchestrator.data.tables.columns.inputs import TableInputs
from orchestrator.errors import BadInput


@DATASETS.register("table")
class TableData(TableOptions):
    PREPROCESSING = TableInputs

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        decoded = self._decode(fitted)
        tell(decoded.fingerprint, "\n".join(decoded.remarks))
        info = DataInfo.parse(decoded.notes)
        assert isinstance(info.preprocessing, TableInputs)
        parts = split_rows(self, decoded.arrays, stratify=info.classes is not None)
        return dataset_of(info, decoded, parts, expand=info.preprocessing.expand)

    def load_for(self, origin: Origin) -> Dataset:
        inputs = origin.info.preprocessing
        if isinstance(inputs, TableInputs) and self.label:
            before = TableData.parse(origin.options, "reload: data")
            origin = origin.for_label(self.label, before.label or self.label)
            if key := self._reshaping_key(before, inputs):
                raise BadInput(
                    f"data.{key}: the model's input columns are fixed, and it was trained with "
                    f"{getattr(before, key)}. Keep that, or train a new model without reload=."
                )
        return super().load_for(origin)

    def _reshaping_key(self, before: "TableData", inputs: TableInputs) -> str | None:
        """An option whose change would give the model other inputs."""
        from orchestrator.data.tables.sheets.sheet import folded

        used = set(map(folded, inputs.names))
        labels = {folded(config.label or "") for config in (self, before)}
        for key in ("ignore", "numeric", "categorical"):
            now, then = (set(map(folded, getattr(c, key))) - labels for c in (self, before))
            added = now - then
            if then - now or (added & used if key == "ignore" else added):
                return key
        keys = ("max_categories", "match_case")
        return next((key for key in keys if getattr(self, key) != getattr(before, key)), None)

    def _decode(self, fitted: DataInfo | None) -> Decoded:
        path = _file(self.path, "path")
        test_path = _file(self.test_path, "test_path") if self.test_path else None

        def read() -> Decoded:
            from orchestrator.data.tables.columns.decoding import Decoder
            from orchestrator.data.tables.sheets.sheet import listed
            from orchestrator.data.tables.sheets.sources import read_sheet

            if not self.label:
                names = listed(read_sheet(path, (), self.encoding).names, 30)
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
