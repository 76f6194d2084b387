"""`data=hub_language`: plain text or chats, for a pretrained language model."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, Batch, DataInfo, Dataset
from orchestrator.data.plain_text import Encoding
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs
from orchestrator.data.remarks import tell
from orchestrator.data.splitting import Indices, hold_out, limited
from orchestrator.data.text.files import read_chunks, text_files
from orchestrator.data.text.token_stream import NO_TARGET
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.base import Head
from orchestrator.pretrained.data.chats import (
    PASSAGE_KEYS,
    PLAIN_TEMPLATE,
    PROMPT_KEYS,
    ChatKeys,
    asking,
    is_document,
    read_chats,
    read_documents,
    read_records,
    tokenised,
)
from orchestrator.pretrained.data.inputs import PretrainedData, most_tokens
from orchestrator.pretrained.data.raw_text import RawTextInputs, Texts, texts_in_sheet
from orchestrator.pretrained.data.sampler import PretrainedSampler
from orchestrator.pretrained.data.sequences import Sequences, SequenceSplit
from orchestrator.pretrained.files import Files
from orchestrator.pretrained.loading import load_tokenizer
from orchestrator.pretrained.module import Pretrained
from orchestrator.schema import Text

if TYPE_CHECKING:
    from orchestrator.tables.sheets.sheet import Sheet

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx"}
_USUAL_TEXT_TOKENS, _USUAL_CHAT_TOKENS = 128, 512


@PREPROCESSINGS.register("hub_language")
class LanguageInputs(RawTextInputs):
    PREDICTS_TEXT = True

    name: str = "hub_language"
    # Whether the model learnt to answer prompts, or to go on with a text.
    chat: bool
    # The key of the prompts, if the user named one.
    prompt: str | None

    def head(self, outputs: int | None) -> Head:
        return Head("language")

    def processor(self) -> Any:
        tokenizer = deepcopy(load_tokenizer(self.files))
        if self.chat and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE
        return tokenizer

    def example(self, shape: Shape) -> Any:
        return torch.tensor([[1, 2]])

    def answerer(self, model: nn.Module) -> PretrainedSampler:
        assert isinstance(model, Pretrained)
        return PretrainedSampler(model, self.files, self.chat)

    def input_columns(self) -> list[str]:
        return [self.prompt or "prompt"]

    def of_sheet(self, sheet: "Sheet") -> Inputs:
        """A row's system message and passage are put with its prompt, as in training."""
        if not self.chat:
            return super().of_sheet(sheet)
        usual = (key for key in PROMPT_KEYS if key in sheet.names)
        prompt = self.prompt or next(usual, "prompt")
        keys = [prompt, *(key for key in ("system", *PASSAGE_KEYS) if key in sheet.names)]
        rows = zip(*texts_in_sheet(sheet, keys), strict=True)
        chats = (asking(dict(zip(keys, row, strict=True)), prompt, not self.prompt) for row in rows)
        return Inputs([str(row) for row in range(len(sheet))], chats)

    def prepared(self, texts: Texts) -> Inputs:
        """Prompts are answered one at a time, so each is a batch."""
        return Inputs([str(row) for row in range(len(texts[0]))], iter(texts[0]))


@DATASETS.register("hub_language")
class LanguageData(PretrainedData):
    PREPROCESSING = LanguageInputs

    val_path: Text | None = None
    test_path: Text | None = None
    max_length: int | None = Field(default=None, ge=2)
    # The keys of a JSON line.
    prompt: Text | None = None
    answer: Text | None = None
    # Which files of a folder are read.
    pattern: Text = Field(default="*", pattern=r"[^./]")
    encoding: Encoding | None = None

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        if fitted and LanguageInputs.of(fitted) and self.max_length is None:
            return self.model_copy(update={"max_length": fitted.input_shape[0]}).load(fitted)
        files, paths = self.model_files(LanguageInputs.of(fitted)), self._paths()
        decoded = decode_once(
            (self.to_tree(), files),
            [path for group in paths.values() for path in group],
            lambda: self._tokenise(files, paths),
        )
        tell(decoded.fingerprint, "\n".join(decoded.remarks))
        notes = decoded.notes
        sequences = {name: Sequences.from_arrays(decoded.arrays, name) for name in paths}
        rows = {name: np.arange(len(part)) for name, part in sequences.items()}
        if "val" not in rows:
            sequences["val"] = sequences["train"]
            rows["train"], rows["val"] = self._held_out(len(rows["train"]), notes["chat"])
        splits = {
            name: SequenceSplit(
                part,
                limited(rows[name], np.zeros(len(part)), self.limit, self.split_seed),
                partial(_next_tokens, part, notes["pad_id"]),
            )
            for name, part in sequences.items()
        }
        inputs = LanguageInputs(
            files=files, chat=notes["chat"], prompt=self.prompt, encoding=self.encoding
        )
        info = DataInfo(input_shape=[notes["max_length"]], preprocessing=inputs)
        return Dataset(
            info, splits["train"], splits["val"], splits.get("test"), decoded.fingerprint
        )

    def _paths(self) -> dict[str, list[Path]]:
        if self.path is None:
            raise BadInput("data.path: give a text file, a folder of them, or a .jsonl file.")
        keys = {"train": "path", "val": "val_path", "test": "test_path"}
        return {
            split: text_files(Path(path), self.pattern, f"data.{key}")
            for split, key in keys.items()
            if (path := getattr(self, key))
        }

    def _held_out(self, count: int, chat: bool) -> tuple[Indices, Indices]:
        """Of plain text it is the end, since neighbouring windows resemble each other."""
        train, val = hold_out(np.zeros(count), self.val_fraction, self.split_seed)
        return (train, val) if chat else (np.arange(len(train)), np.arange(len(train), count))

    def _holds_chats(self, path: Path) -> bool:
        if _has_suffix(path, _JSON_SUFFIXES):
            records = read_records(path, self.encoding)
            return bool(self.prompt or self.answer) or not is_document(next(records, ("", {}))[1])
        if self.prompt or self.answer or _has_suffix(path, _TABLE_SUFFIXES):
            raise BadInput(
                f"{path} would be learnt as one plain text. Save prompts and answers as JSON "
                'Lines, in a .jsonl file with lines such as {"prompt": "...", "answer": "..."}.'
            )
        return False

    def _tokenise(self, files: Files, paths: dict[str, list[Path]]) -> Decoded:
        kinds = {self._holds_chats(path) for group in paths.values() for path in group}
        if len(kinds) > 1:
            raise BadInput(
                "data.path: the data mixes chats and plain text. Keep one kind, as with "
                "data.pattern='*.txt'."
            )
        chat, tokenizer = kinds.pop(), load_tokenizer(files)
        length = most_tokens(
            files, self.max_length, _USUAL_CHAT_TOKENS if chat else _USUAL_TEXT_TOKENS
        )
        arrays, remarks = dict[str, Any](), list[str]()
        for split, group in paths.items():
            chunks = (
                self._chats(path, tokenizer, length, remarks)
                if chat
                else self._windows(path, tokenizer, length)
                for path in group
            )
            if not len(sequences := Sequences.of(chunks)):
                raise BadInput(" ".join([f"{group[0]} has nothing to learn from.", *remarks]))
            arrays |= sequences.to_arrays(split)
        notes = {"chat": chat, "max_length": length, "pad_id": tokenizer.pad_token_id}
        return Decoded(arrays, notes, remarks=remarks)

    def _windows(self, path: Path, tokenizer: Any, length: int) -> dict[str, Any]:
        """A window's first token is not scored. It is the model's start token, if that has one,
        and else the last of the window before."""

        def encoded(text: str, special: bool = False) -> list[int]:
            return list(tokenizer(text, add_special_tokens=special, verbose=False).input_ids)

        if _has_suffix(path, _JSON_SUFFIXES):
            end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            pieces = (encoded(text) + end for text in read_documents(path, self.encoding))
        else:
            pieces = (encoded(t) for t in _cut_before_spaces(read_chunks(path, self.encoding)))
        ids, step = np.concatenate([np.array(piece, np.int32) for piece in pieces]), length - 1
        if (start := encoded("a", special=True)[:1]) == [tokenizer.bos_token_id]:
            return {
                "input_ids": [np.r_[start, ids[n : n + step]] for n in range(0, len(ids), step)]
            }
        return {"input_ids": [ids[n : n + length] for n in range(0, len(ids) - 1, step)]}

    def _chats(self, path: Path, tokenizer: Any, length: int, remarks: list[str]) -> dict[str, Any]:
        columns: dict[str, Any] = {"input_ids": [], "scored": []}
        cut, lost = 0, []
        for place, chat in read_chats(path, ChatKeys(self.prompt, self.answer), self.encoding):
            ids, scored = tokenised(tokenizer, chat, place)
            if any(scored[1:length]):
                cut += len(ids) > length
                columns["input_ids"].append(np.array(ids[:length], np.int32))
                columns["scored"].append(np.array(scored[:length]))
            else:
                lost.append(place)
        if cut:
            remarks.append(f"{path}: {cut:,} chat(s) are cut at {length} tokens (data.max_length).")
        if lost:
            remarks.append(
                f"{len(lost):,} chat(s) have no answer in their first {length} tokens "
                f"(data.max_length) and are left out, first {lost[0]}."
            )
        return columns


def _has_suffix(path: Path, suffixes: set[str]) -> bool:
    return bool(suffixes & {suffix.lower() for suffix in path.suffixes})


def _cut_before_spaces(chunks: Iterator[str]) -> Iterator[str]:
    """A space belongs to the token after it, so a chunk hands its last word on to the next."""
    held = next(chunks)
    for chunk in chunks:
        text = held + chunk
        end = max(text.rfind(" ", 0, len(held)), 0)
        yield text[:end]
        held = text[end:]
    yield held


def _next_tokens(
    sequences: Sequences, pad_id: int, rows: Indices, device: torch.device, buckets: Sequence[int]
) -> Batch:
    inputs = sequences.padded(rows, pad_id, device, buckets)
    scored = inputs.pop("scored", inputs["attention_mask"])
    targets = inputs["input_ids"].masked_fill(scored == 0, NO_TARGET)
    return Batch({name: column[:, :-1] for name, column in inputs.items()}, targets[:, 1:])
