"""`data=table`: a table with a label column, from any of the files that tables come in."""

from orchestrator.data.cache import Allocate, Decoded, decode_in_place
from orchestrator.data.dataset import DATASETS, DataInfo, Dataset, Origin
from orchestrator.data.in_memory import dataset_of, split_rows
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.tables.columns.inputs import TableInputs
from orchestrator.tables.columns.options import TableOptions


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
        if origin.evaluating and self.folds and self.path != origin.options.get("path"):
            # Every row of a new file is scored, and a fold in time order leaves the last ones out.
            return self.model_copy(update={"folds": None, "fold": 0}).load_for(origin)
        return super().load_for(origin)

    def _reshaping_key(self, before: "TableData", inputs: TableInputs) -> str | None:
        """An option whose change would give the model other inputs."""
        from orchestrator.tables.sheets.sheet import folded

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
        def read(allocate: Allocate) -> Decoded:
            from orchestrator.tables.columns.decoding import decode

            return decode(self, fitted, allocate)

        identity = self.model_dump(exclude={"baseline"}), fitted and fitted.to_tree()
        return decode_in_place(identity, self.files(), read)
