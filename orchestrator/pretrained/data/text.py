"""`data=hub_text`: a table with a label and one or two columns of text, for a pretrained model."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from orchestrator.cuda import upload
from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, Batch, DataInfo, Dataset, Origin
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, LabelScale
from orchestrator.data.remarks import tell
from orchestrator.data.splitting import Indices
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.base import Head
from orchestrator.pretrained.data.inputs import PretrainedData, most_tokens
from orchestrator.pretrained.data.raw_text import RawTextInputs, Texts, texts_in_sheet
from orchestrator.pretrained.data.sequences import Sequences, SequenceSplit
from orchestrator.pretrained.loading import load_tokenizer
from orchestrator.schema import Count, Text
from orchestrator.tables.columns.options import LabelledTable, Names

_USUAL_TOKENS = 256
_TEXTS_AT_ONCE = 2000
_TEXTS_PER_PREDICTION = 64

ColumnNames = Annotated[
    list[Text],
    Field(max_length=2),
    BeforeValidator(lambda v: [] if v is None else v if isinstance(v, list) else [v]),
]


@PREPROCESSINGS.register("hub_text")
class TextInputs(RawTextInputs):
    name: str = "hub_text"
    columns: list[str]
    max_length: int
    pad_id: int
    # The classes, if a text may have any number of them.
    label_set: list[str] | None = None

    @property
    def has_label_sets(self) -> bool:
        return self.label_set is not None

    @property
    def gives_values(self) -> bool:
        return self.has_label_sets or super().gives_values

    def outputs(self, model: nn.Module, inputs: Inputs) -> Tensor:
        outputs = super().outputs(model, inputs)
        return outputs.sigmoid() if self.label_set else outputs

    def output_rows(self, outputs: Tensor) -> list[dict[str, Any]]:
        if not self.label_set:
            return super().output_rows(outputs)
        rows = [dict(zip(self.label_set, row, strict=True)) for row in outputs.tolist()]
        return [
            {"labels": "|".join(name for name, chance in row.items() if chance > 0.5)}
            | {f"probability_{name}": round(chance, 6) for name, chance in row.items()}
            for row in rows
        ]

    def head(self, outputs: int | None) -> Head:
        return Head("text", outputs, self.pad_id)

    def processor(self) -> Any:
        tokenizer = deepcopy(load_tokenizer(self.files))
        tokenizer.model_max_length = self.max_length
        return tokenizer

    def input_columns(self) -> list[str]:
        return self.columns

    def example(self, shape: Shape) -> Any:
        texts = [["One example.", "Here is another, which is a little longer."]] * len(self.columns)
        return next(self.prepared(texts).batches)

    def prepared(self, texts: Texts) -> Inputs:
        sequences, rows = Sequences.of(self.tokenise(texts)), np.arange(len(texts[0]))
        return Inputs.sliced(
            [str(row) for row in rows],
            lambda part: sequences.padded(rows[part], self.pad_id, torch.device("cpu")),
            _TEXTS_PER_PREDICTION,
        )

    def tokenise(self, texts: Texts) -> Iterator[dict[str, Any]]:
        tokenizer = load_tokenizer(self.files)
        for start in range(0, len(texts[0]), _TEXTS_AT_ONCE):
            tokens = tokenizer(
                *(column[start : start + _TEXTS_AT_ONCE] for column in texts),
                truncation=True,
                max_length=self.max_length,
                return_attention_mask=False,
            )
            # Some tokenizers give an empty text no token at all, and no model takes that.
            yield {
                name: [row or [self.pad_id * (name == "input_ids")] for row in rows]
                for name, rows in tokens.items()
            }


@DATASETS.register("hub_text")
class TextData(PretrainedData, LabelledTable):
    PREPROCESSING = TextInputs

    text: ColumnNames = []
    max_length: Count | None = None
    # What lies between the several labels of a cell. With false, a cell is always one label.
    label_separator: Literal[False] | Annotated[str, Field(min_length=1)] | None = None
    # With the label's name, it holds classes whatever they look like.
    categorical: Names = []

    def load_for(self, origin: Origin) -> Dataset:
        if TextInputs.of(origin.info) and self.label:
            origin = origin.for_label(self.label, origin.options.get("label") or self.label)
        return super().load_for(origin)

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        fitted = fitted if TextInputs.of(fitted) else None
        files = self.model_files(TextInputs.of(fitted))
        identity = self.to_tree(), files, fitted and fitted.to_tree()
        decoded = decode_once(identity, self.files(), lambda: self._decode(files, fitted))
        tell(decoded.fingerprint, "\n".join(decoded.remarks))
        arrays, notes = decoded.arrays, decoded.notes
        inputs = TextInputs.parse(
            notes["inputs"]
            | {"files": files, "columns": self.text, "encoding": self.encoding}
            | {"label_set": notes["classes"] if "are_sets" in notes else None}
        )
        splits = {}
        for name, source in notes["splits"].items():
            sequences = Sequences.from_arrays(arrays, source)
            collate = partial(_labelled, sequences, arrays[f"{source}_y"], inputs)
            splits[name] = SequenceSplit(sequences, arrays[f"{name}_rows"], files, collate)
        info = DataInfo(
            input_shape=[inputs.max_length], classes=notes["classes"], preprocessing=inputs
        )
        return Dataset(
            info, splits["train"], splits["val"], splits.get("test"), decoded.fingerprint
        )

    def _decode(self, files: dict[str, str], fitted: DataInfo | None) -> Decoded:
        from orchestrator.pretrained.label_sets import TextLabels

        table = TextLabels.of(self, self.text, fitted)
        assert isinstance(table, TextLabels)
        table.separator = self.label_separator
        table.are_sets = bool(fitted and fitted.preprocessing.has_label_sets)
        for source in ("train", "test") if self.test_path else ("train",):
            table.add(source)
        self._check_columns(table.sheets["train"])
        scale = None
        if table.classes is None:
            known = fitted.preprocessing.label if fitted else None
            labels = table.targets["train"][table.rows["train"][1]]
            scale = LabelScale.fit(labels, known, str(self.label))
        inputs = TextInputs(
            files=files,
            columns=self.text,
            max_length=most_tokens(files, self.max_length, _USUAL_TOKENS),
            pad_id=load_tokenizer(files).pad_token_id,
            label=scale,
        )
        self._require_room(inputs)
        arrays = {f"{name}_rows": rows for name, (_, rows) in table.rows.items()}
        remarks = list(table.remarks)
        for source, sheet in table.sheets.items():
            texts = texts_in_sheet(sheet, self.text)
            sequences = Sequences.of(inputs.tokenise(texts))
            arrays |= sequences.to_arrays(source) | {f"{source}_y": table.targets[source]}
            if empty := sum(not any(row) for row in zip(*texts, strict=True)):
                remarks.append(f"{sheet.source}: {empty:,} row(s) have no text.")
            if full := int((np.diff(sequences.ends) == inputs.max_length).sum()):
                remarks.append(
                    f"{sheet.source}: {full:,} text(s) reach data.max_length, and are read only "
                    f"up to {inputs.max_length} tokens."
                )
        notes = {
            "inputs": inputs.model_dump(mode="json", include={"max_length", "pad_id", "label"}),
            "classes": table.classes,
            **({"are_sets": True} if table.are_sets else {}),
            "splits": {name: source for name, (source, _) in table.rows.items()},
        }
        return Decoded(arrays, notes, remarks=remarks)

    def _check_columns(self, sheet: Any) -> None:
        if not self.text:
            raise BadInput(
                f"data.text: name the column of text, or two as [a,b]. {sheet.source} has: "
                f"{', '.join(sheet.names[:30])}."
            )
        for name in self.text:
            if sheet.position(name, "data.text") == sheet.position(self.label):
                raise BadInput(f"data.text: '{name}' is the label, so it cannot be an input too.")

    def _require_room(self, inputs: TextInputs) -> None:
        own = load_tokenizer(inputs.files).num_special_tokens_to_add(pair=len(self.text) == 2)
        if inputs.max_length < own + len(self.text):
            raise BadInput(
                f"data.max_length: the tokenizer adds {own} tokens of its own, so "
                f"{inputs.max_length} leaves no room for the text."
            )


def _labelled(
    sequences: Sequences,
    labels: NDArray[Any],
    inputs: TextInputs,
    rows: Indices,
    device: torch.device,
    buckets: Sequence[int],
) -> Batch:
    targets = torch.from_numpy(labels[rows])
    targets = targets.float() if inputs.label_set else targets
    return Batch(
        sequences.padded(rows, inputs.pad_id, device, buckets),
        [upload(part, device) for part in inputs.label.targets(targets)]
        if inputs.label
        else upload(targets, device),
    )
