"""`data=text`: a text file, or a folder of them, as a stream of characters or words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.data.cache import Decoded, decode_once
from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset, Origin
from orchestrator.data.plain_text import Encoding
from orchestrator.data.remarks import tell
from orchestrator.data.text.files import read_chunks, text_files
from orchestrator.data.text.token_stream import TokenStream
from orchestrator.data.text.vocabulary import UNKNOWN_ID, Numbering, Unit, Vocabulary
from orchestrator.errors import BadInput
from orchestrator.schema import Count, Fraction, Text

Streams = dict[str, NDArray[Any]]

_SPLIT_NAMES = {"test": {"test"}, "val": {"val", "valid", "validation"}, "train": {"train"}}
_COUNTED_AT_ONCE = 1 << 20
_MOST_UNKNOWN = 0.03


@DATASETS.register("text")
class TextData(DataConfig):
    PREPROCESSING = Vocabulary

    unit: Unit = "char"
    window: Count = 64
    val_path: Text | None = None
    test_path: Text | None = None
    test_fraction: Fraction = 0.0
    # Which files of a folder are read.
    pattern: Text = Field(default="*", pattern=r"[^./]")
    encoding: Encoding | None = None
    vocabulary_path: Text | None = None
    min_count: Count = 1
    max_vocabulary: Count | None = None

    def load(self, fitted: DataInfo | None = None) -> Dataset:
        files = self._files()
        identity = (self.name, self.path, self.val_path, self.test_path, self.pattern)
        decoded = decode_once(
            (*identity, self.unit, self.encoding),
            [file for group in files.values() for file in group],
            lambda: self._tokenise(files),
        )
        tokens, streams = decoded.notes["tokens"], self._split(decoded.arrays)
        vocabulary = self._vocabulary(fitted, tokens, streams["train"])
        ids = np.array(vocabulary.ids(tokens), np.int64)
        if (ids == UNKNOWN_ID).all():
            raise BadInput(f"data.path: no {self.unit} of {self.path} is in the vocabulary.")
        splits = {name: TokenStream(stream, ids, self.window) for name, stream in streams.items()}
        info = DataInfo(input_shape=[self.window], preprocessing=vocabulary)
        # A vocabulary file can change while the text does not.
        content = Decoded(
            {"ids": ids}, {"text": decoded.fingerprint, "size": len(vocabulary.tokens)}
        )
        fingerprint = content.fingerprinted().fingerprint
        if fitted or self.vocabulary_path:
            tell(fingerprint, self._unknown_remarks(streams, ids))
        train, val, test = splits["train"], splits["val"], splits.get("test")
        return Dataset(info, train, val, test, fingerprint, held_out=splits.keys() - files.keys())

    def load_for(self, origin: Origin) -> Dataset:
        saved = origin.info.preprocessing
        if not isinstance(saved, Vocabulary):
            # A vocabulary from a file is given, not fitted.
            return self.load() if self.vocabulary_path else super().load_for(origin)
        before = TextData.parse(origin.options, "reload: data")
        keys = ["min_count", "max_vocabulary"]
        if self.vocabulary_path not in (None, before.vocabulary_path):
            given = Vocabulary.from_file(Path(str(self.vocabulary_path)), self.unit, self.encoding)
            keys += ["vocabulary_path"] * (given.tokens != saved.tokens)
        for key in keys:
            if getattr(self, key) != getattr(before, key):
                raise BadInput(
                    f"data.{key}: the model's weights belong to its own vocabulary of "
                    f"{len(saved.tokens):,} tokens. Leave it out, or train a new model without "
                    "reload=."
                )
        return super().load_for(origin)

    def _unknown_remarks(self, streams: Streams, ids: NDArray[np.int64]) -> str:
        if not (unknown := ids == UNKNOWN_ID).any():
            return ""
        shares = {
            name: _counts(stream, len(ids))[unknown].sum() / len(stream)
            for name, stream in streams.items()
        }
        found = [f"{name} {share:.0%}" for name, share in shares.items() if share > _MOST_UNKNOWN]
        remark = f"Many {self.unit}s are not in the vocabulary, and are read as <unk>: "
        return f"{remark}{', '.join(found)}." if found else ""

    def _files(self) -> dict[str, list[Path]]:
        if self.path is None:
            raise BadInput("data.path: give a text file, or a folder of them.")
        root = Path(self.path)
        apart = {
            split: text_files(Path(path), self.pattern, f"data.{split}_path")
            for split, path in (("val", self.val_path), ("test", self.test_path))
            if path
        }
        taken = {file.resolve() for group in apart.values() for file in group}
        found = [f for f in text_files(root, self.pattern, "data.path") if f.resolve() not in taken]
        if not found:
            raise BadInput(f"data.path: {root} is all held out by data.val_path or data.test_path.")
        named: dict[str, list[Path]] = {}
        for file in found:
            words = set(".".join(file.relative_to(root).parts).lower().split("."))
            if split := next((s for s, names in _SPLIT_NAMES.items() if names & words), None):
                named.setdefault(split, []).append(file)
        return (named if "train" in named else {"train": found}) | apart

    def _tokenise(self, files: dict[str, list[Path]]) -> Decoded:
        numbering = Numbering(self.unit)
        arrays = {split: numbering.encode(self._chunks(files[split])) for split in sorted(files)}
        return Decoded(arrays, {"tokens": numbering.tokens})

    def _chunks(self, files: list[Path]) -> Iterator[str]:
        """Each file starts on a new line."""
        last = "\n"
        for file in files:
            if not last.endswith("\n"):
                yield (last := "\n")
            for chunk in read_chunks(file, self.encoding):
                last = chunk or last
                yield chunk

    def _split(self, given: Streams) -> Streams:
        """What has no file of its own comes from the end of the training text."""
        streams, total = dict(given), len(given["train"])
        for name, fraction in (("test", self.test_fraction), ("val", self.val_fraction)):
            if name not in streams and fraction:
                end = max(len(streams["train"]) - max(round(total * fraction), 2), 0)
                streams["train"], streams[name] = np.split(streams["train"], [end])
        for name, stream in streams.items():
            if len(stream) < 2:
                raise BadInput(
                    f"data: the {name} part has {len(stream)} {self.unit}(s), and a prediction "
                    f"takes 2. {self.path} has {total:,}. Add text, or hold out less of it "
                    "(data.val_fraction, data.test_fraction)."
                )
        most = self.limit * self.window + 1 if self.limit else None
        return {name: stream[:most] for name, stream in streams.items()}

    def _vocabulary(
        self, fitted: DataInfo | None, tokens: list[str], train: NDArray[Any]
    ) -> Vocabulary:
        if fitted and isinstance(saved := fitted.preprocessing, Vocabulary):
            if saved.unit != self.unit:
                raise BadInput(
                    f"data.unit: is {self.unit}, but the model reads by {saved.unit}. "
                    f"Set data.unit={saved.unit}."
                )
            return saved
        if self.vocabulary_path:
            return Vocabulary.from_file(Path(self.vocabulary_path), self.unit, self.encoding)
        counts = _counts(train, len(tokens))
        ranked = sorted(zip((-counts).tolist(), tokens, strict=True))[: self.max_vocabulary]
        kept = [token for negated, token in ranked if -negated >= self.min_count]
        return Vocabulary.of(kept, self.unit, f"data.min_count: {self.min_count}")


def _counts(stream: NDArray[Any], tokens: int) -> NDArray[np.int64]:
    counts = np.zeros(tokens, np.int64)
    for start in range(0, len(stream), _COUNTED_AT_ONCE):
        counts += np.bincount(stream[start : start + _COUNTED_AT_ONCE], minlength=tokens)
    return counts
