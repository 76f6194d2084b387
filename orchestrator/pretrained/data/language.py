"""`data=hub_language`: plain text or chats, for a pretrained language model."""

import itertools
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, DataInfo, Dataset
from orchestrator.data.plain_text import Encoding
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs
from orchestrator.data.remarks import tell
from orchestrator.data.splitting import Indices, hold_out, limited
from orchestrator.data.text.files import read_chunks, text_files
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.pretrained.base import Head
from orchestrator.pretrained.data import first_rules
from orchestrator.pretrained.data.chats import (
    CHAT_KEYS,
    PASSAGE_KEYS,
    PROMPT_KEYS,
    SYSTEM_KEYS,
    TOOL_KEYS,
    ChatKeys,
    ChatReader,
    documents,
    is_document,
)
from orchestrator.pretrained.data.inputs import (
    PretrainedData,
    most_tokens,
    position_limit,
    settings,
    token_limit,
)
from orchestrator.pretrained.data.packing import next_tokens
from orchestrator.pretrained.data.raw_text import RawTextInputs, Texts, texts_in_sheet
from orchestrator.pretrained.data.records import Records, has_records, read_records
from orchestrator.pretrained.data.sampler import PretrainedSampler, end_ids
from orchestrator.pretrained.data.sequences import Sequences
from orchestrator.pretrained.data.templates import Template, Tokenised
from orchestrator.pretrained.files import Files
from orchestrator.pretrained.loading import load_tokenizer
from orchestrator.pretrained.module import Pretrained
from orchestrator.schema import Text

if TYPE_CHECKING:
    from orchestrator.tables.sheets.sheet import Sheet

_USUAL_TEXT_TOKENS, _USUAL_CHAT_TOKENS = 128, 512


@PREPROCESSINGS.register("hub_language")
class LanguageInputs(RawTextInputs):
    PREDICTS_TEXT = True

    name: str = "hub_language"
    # Whether the model learnt to answer prompts, or to go on with a text.
    chat: bool
    # The key of the prompts, if the user named one.
    prompt: str | None
    # The end of the template's opening of an answer, if the answers that it learnt went without.
    unopened: str = ""
    version: Literal[1, 2] = 2

    def head(self, outputs: int | None) -> Head:
        return Head("language")

    def processor(self) -> Any:
        tokenizer = deepcopy(load_tokenizer(self.files))
        if self.chat:
            tokenizer.chat_template = Template(tokenizer).exported(self.unopened)
        return tokenizer

    def example(self, shape: Shape) -> Any:
        return torch.tensor([[1, 2]])

    def generation_settings(self) -> dict[str, Any]:
        name = "generation_config.json"
        given = settings(self.files, name) if name in self.files else {}
        # With that flag, transformers would take the end token from config.json again.
        given.pop("_from_model_config", None)
        ends = end_ids(self.files, self.chat)
        return given | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}

    def answerer(self, model: nn.Module) -> PretrainedSampler:
        assert isinstance(model, Pretrained)
        return PretrainedSampler(model, self.files, self.chat, self.unopened)

    def input_columns(self) -> list[str]:
        return [self.prompt or "prompt"]

    def of_sheet(self, sheet: "Sheet") -> Inputs:
        """A row's system message, history, tools and passage are read as in training."""
        if not self.chat:
            return super().of_sheet(sheet)
        names = dict.fromkeys(sheet.names)
        names = names if self.version == 1 else ChatKeys(self.prompt, None).respelt(names)
        usual = (key for key in (*PROMPT_KEYS, *CHAT_KEYS) if key in names)
        prompt = self.prompt or next(usual, "prompt")
        context: tuple[str, ...] = (*SYSTEM_KEYS, *PASSAGE_KEYS, *TOOL_KEYS, "history")
        if self.version == 1:
            context = ("system",) if self.prompt else ("system", *PASSAGE_KEYS)
        keys = [prompt, *(key for key in context if key in names)]
        columns = [
            sheet.column(key).to_pylist()
            if sheet.chunks(key).type.num_fields
            else texts_in_sheet(sheet, [key])[0]
            for key in keys
        ]
        reader = ChatReader(ChatKeys(self.prompt, None))
        chats = (
            reader.question(dict(zip(keys, cells, strict=True)), sheet.at(row, prompt))
            for row, cells in enumerate(zip(*columns, strict=True))
        )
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
    # The keys of a record.
    prompt: Text | None = None
    answer: Text | None = None
    # Which files of a folder are read.
    pattern: Text = Field(default="*", pattern=r"[^./]")
    encoding: Encoding | None = None
    # The share of the answers that may be cut at max_length, or be empty.
    max_cut: float = Field(default=0.05, ge=0, le=1)
    # Whether the short chats of a batch share rows.
    pack: bool = True
    # Of the rules by which files are read. A stored run keeps its own.
    version: Literal[1, 2] = 2

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        if fitted and LanguageInputs.of(fitted) and self.max_length is None:
            return self.model_copy(update={"max_length": fitted.input_shape[0]}).load(fitted)
        files, paths = self.model_files(LanguageInputs.of(fitted)), self._paths()
        decoded = decode_once(
            (self.model_dump(exclude={"pack"}), files),
            [path for group in paths.values() for path in group],
            lambda: self._tokenise(files, paths),
        )
        tell(decoded.fingerprint, "\n".join(decoded.remarks))
        notes = decoded.notes
        sequences = {name: Sequences.from_arrays(decoded.arrays, name) for name in paths}
        rows = {name: np.arange(len(part)) for name, part in sequences.items()}
        if "val" not in rows:
            sequences["val"] = sequences["train"]
            rows["train"], rows["val"] = self._held_out(sequences["train"], decoded)
        splits = {}
        for name, part in sequences.items():
            kept = limited(rows[name], np.zeros(len(part)), self.limit, self.split_seed)
            packs = self.pack and notes["chat"] and name == "train"
            width = min(2 * notes["max_length"], position_limit(files)) if packs else None
            splits[name] = next_tokens(part, kept, files, notes["pad_id"], width)
        inputs = LanguageInputs(
            files=files,
            chat=notes["chat"],
            prompt=self.prompt,
            encoding=self.encoding,
            unopened=notes.get("unopened", ""),
            version=self.version,
        )
        return Dataset(
            DataInfo(input_shape=[notes["max_length"]], preprocessing=inputs),
            splits["train"],
            splits["val"],
            splits.get("test"),
            decoded.fingerprint,
            held_out=splits.keys() - paths.keys(),
        )

    def _paths(self) -> dict[str, list[Path]]:
        if self.path is None:
            raise BadInput("data.path: give a text file, a folder of them, JSON or a table.")
        keys = {"train": "path", "val": "val_path", "test": "test_path"}
        return {
            split: text_files(Path(path), self.pattern, f"data.{key}")
            for split, key in keys.items()
            if (path := getattr(self, key))
        }

    def _held_out(self, sequences: Sequences, decoded: Decoded) -> tuple[Indices, Indices]:
        """Whole chats. Of plain text it is the end, since neighbouring windows are alike."""
        count = len(sequences)
        records = decoded.arrays.get("records", np.arange(count))
        train, val = hold_out(np.zeros(records[-1] + 1), self.val_fraction, self.split_seed)
        held = np.isin(records, val) if decoded.notes["chat"] else records >= len(train)
        return np.flatnonzero(~held), np.flatnonzero(held)

    def _records(self, path: Path, remarks: list[str]) -> Records:
        keys = ChatKeys(self.prompt, self.answer)
        for place, record in read_records(path, self.encoding, remarks):
            yield place, record if self.version == 1 else keys.respelt(record)

    def _holds_chats(self, path: Path) -> bool:
        if has_records(path):
            records = self._records(path, [])
            return bool(self.prompt or self.answer) or not is_document(next(records, ("", {}))[1])
        if self.prompt or self.answer:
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
        notes = {"chat": chat, "max_length": length, "pad_id": tokenizer.pad_token_id}
        for split, group in paths.items():
            if chat:
                chats = self._chats(group, files, length, remarks)
                parts = [part for parts in chats for part in parts]
                columns = {"input_ids": [p.ids for p in parts], "scored": [p.scored for p in parts]}
                sequences = Sequences.of([columns])
                if split == "train" and len(parts) > len(chats):
                    arrays["records"] = np.repeat(np.arange(len(chats)), list(map(len, chats)))
                if split == "train" and parts and all(part.unopened for part in parts):
                    notes["unopened"] = parts[0].unopened
            else:
                sequences = Sequences.of(self._windows(p, files, length, remarks) for p in group)
            if not len(sequences):
                raise BadInput(" ".join([f"{group[0]} has nothing to learn from.", *remarks]))
            arrays |= sequences.to_arrays(split)
        return Decoded(arrays, notes, remarks=remarks)

    def _windows(self, path: Path, files: Files, length: int, remarks: list[str]) -> dict[str, Any]:
        """A window's first token is not scored. It is the model's start token, if that has one,
        and else the last of the window before. No text gets a token that it has already."""
        tokenizer, adds_always = load_tokenizer(files), self.version == 1

        def encoded(text: str, special: bool = False) -> list[int]:
            return list(tokenizer(text, add_special_tokens=special, verbose=False).input_ids)

        def ended(text: str) -> list[int]:
            has_end = not adds_always and text.rstrip().endswith(tokenizer.eos_token or "")
            is_done = has_end or tokenizer.eos_token_id is None
            return encoded(text) + ([] if is_done else [tokenizer.eos_token_id])

        if has_records(path):
            records = self._records(path, remarks)
            pieces = map(ended, documents(records, path, remarks, reads_marks=self.version > 1))
        else:
            pieces = map(encoded, _cut_before_spaces(read_chunks(path, self.encoding)))
        ids, step = np.fromiter(itertools.chain.from_iterable(pieces), np.int32), length - 1
        if encoded("a", special=True)[:1] != [start := tokenizer.bos_token_id]:
            return {"input_ids": [ids[n : n + length] for n in range(0, len(ids) - 1, step)]}
        windows = (ids[n : n + step] for n in range(0, len(ids), step))
        started = (w if w[0] == start and not adds_always else np.r_[start, w] for w in windows)
        return {"input_ids": [window for window in started if len(window) > 1]}

    def _chats(
        self, paths: list[Path], files: Files, length: int, remarks: list[str]
    ) -> list[list[Tokenised]]:
        """Each record's sequences, if they have an answer within `length`."""
        template, keys = Template(load_tokenizer(files)), ChatKeys(self.prompt, self.answer)
        chats, ends, empty = [], [], []
        for path in paths:
            reader = ChatReader(keys)
            for place, record in self._records(path, remarks):
                if self.version == 1:
                    parts = [first_rules.tokenised(template, record, keys, place)]
                else:
                    parts = template.tokenised(reader.chat(record, place), place)
                ends += [end for part in parts for end in part.answer_ends]
                cut = (p._replace(ids=p.ids[:length], scored=p.scored[:length]) for p in parts)
                if kept := [part for part in cut if part.scored[1:].any()]:
                    chats.append(kept)
            remarks += reader.remarks(path)
            empty += reader.empty
        where = paths[0] if len(paths) == 1 else paths[0].parent
        remarks += self._losses(where, sorted(ends), empty, length, token_limit(files))
        return chats

    def _losses(
        self, where: Path, ends: list[int], empty: list[str], length: int, limit: int
    ) -> list[str]:
        """Remarks on the answers that are not learnt whole, unless they are too many."""
        total, cut, remarks = len(ends) + len(empty), sum(end > length for end in ends), []
        if empty:
            remarks.append(f"{len(empty):,} empty answer(s) are left out, first {empty[0]}.")
        if cut:
            remarks.append(
                f"{where}: {cut:,} of {total:,} answer(s) are cut or left out at {length} tokens "
                "(data.max_length)."
            )
        spare = int(self.max_cut * total + 1e-9) - len(empty)
        if cut <= spare or self.version == 1:
            return remarks
        advice = "Remove those records"
        if spare >= 0 and (enough := ends[-1 - spare]) <= limit:
            advice = f"Set data.max_length={ends[-1] if ends[-1] <= limit else enough}"
        elif cut:
            advice = f"The longest has {ends[-1]} tokens, and the model takes {limit}. {advice}"
        raise BadInput(
            f"{' '.join(remarks)} That is more than data.max_cut={self.max_cut} of the answers. "
            f"{advice}, or raise data.max_cut."
        )


def _cut_before_spaces(chunks: Iterator[str]) -> Iterator[str]:
    """A space belongs to the token after it, so a chunk hands its last word on to the next."""
    held = next(chunks)
    for chunk in chunks:
        text = held + chunk
        end = max(text.rfind(" ", 0, len(held)), 0)
        yield text[:end]
        held = text[end:]
    yield held
