"""The tokens that a language model knows. They are its preprocessing, saved in checkpoints."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.data.npy import conform_batch, read_npy
from orchestrator.data.preprocessing import PREPROCESSINGS, Inputs, Preprocessing
from orchestrator.data.text.files import normalised, read_chunks
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape

Unit: TypeAlias = Literal["char", "word"]

UNKNOWN, UNKNOWN_ID = "<unk>", 0
_WORD = re.compile(r"\S+|\n")


def tokenise(text: str, unit: Unit) -> list[str]:
    """A word is whatever stands between spaces. A line end is a word too."""
    return list(text) if unit == "char" else _WORD.findall(text)


class Numbering:
    """Gives each distinct token a number, with no regard to any vocabulary."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._numbers: defaultdict[str, int] = defaultdict(count().__next__)

    @property
    def tokens(self) -> list[str]:
        return list(self._numbers)

    def encode(self, chunks: Iterable[str]) -> NDArray[Any]:
        """In the narrowest type that holds the numbers."""
        parts: list[NDArray[Any]] = [np.empty(0, np.uint8)]
        for chunk in chunks:
            numbers = self._characters(chunk) if self._unit == "char" else self._words(chunk)
            parts.append(numbers.astype(np.min_scalar_type(len(self._numbers))))
        return np.concatenate(parts)

    def _words(self, text: str) -> NDArray[np.uint32]:
        return np.fromiter(map(self._numbers.__getitem__, tokenise(text, "word")), np.uint32)

    def _characters(self, text: str) -> NDArray[np.uint32]:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        present = np.flatnonzero(np.bincount(points))
        table = np.empty(sys.maxunicode + 1, np.uint32)
        table[present] = [self._numbers[chr(point)] for point in present]
        return table.take(points)


@PREPROCESSINGS.register("vocabulary")
class Vocabulary(Preprocessing):
    name: str = "vocabulary"
    unit: Unit
    # A token's place is its id. The first stands for every token that is not listed.
    tokens: list[str] = Field(min_length=2)

    @classmethod
    def of(cls, tokens: Iterable[str], unit: Unit, source: str) -> Self:
        distinct = list(dict.fromkeys([UNKNOWN, *tokens]))
        if len(distinct) == 1:
            raise BadInput(f"{source} leaves no token in the vocabulary.")
        return cls(unit=unit, tokens=distinct)

    @classmethod
    def from_file(cls, path: Path, unit: Unit, encoding: str | None) -> Self:
        """Every token of a text file, or the strings of a JSON list or the keys of an object."""
        text, source = "".join(read_chunks(path, encoding)), f"data.vocabulary_path: {path}"
        if path.suffix.lower() != ".json":
            return cls.of(tokenise(text, unit), unit, source)
        try:
            tokens = json.loads(text)
        except ValueError as error:
            raise BadInput(f"{source} is not valid JSON: {error}.") from None
        if not isinstance(tokens, list | dict):
            raise BadInput(f'{source} should hold a list of tokens, such as ["a", "b"].')
        for token in tokens:
            if token != UNKNOWN and not (type(token) is str and tokenise(token, unit) == [token]):
                raise BadInput(f"{source} lists {token!r}, which is not one {unit} (data.unit).")
        return cls.of(map(normalised, tokens), unit, source)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def ids(self, tokens: Iterable[str]) -> list[int]:
        known = self._ids
        return [known.get(token, UNKNOWN_ID) for token in tokens]

    def split(self, text: str) -> list[str]:
        return tokenise(normalised(text), self.unit)

    def join(self, tokens: Iterable[str]) -> str:
        return "".join(tokens) if self.unit == "char" else re.sub(" ?\n ?", "\n", " ".join(tokens))

    def read(self, paths: list[Path], shape: Shape, batch_size: int) -> Inputs:
        windows = np.concatenate([self._windows(path, shape) for path in paths])
        names = [str(row) for row in range(len(windows))]
        return Inputs.sliced(names, torch.from_numpy(windows).__getitem__, batch_size)

    def _windows(self, path: Path, shape: Any) -> NDArray[np.int64]:
        """Token ids from a .npy file, or a text cut into windows with the last one filled up."""
        if path.suffix.lower() == ".npy":
            given = conform_batch(read_npy(path), shape, path)
            if not np.isin(given, np.arange(len(self.tokens))).all():
                raise BadInput(f"{path} should hold token ids from 0 to {len(self.tokens) - 1}.")
            return given.astype(np.int64)
        if not (ids := self.ids(self.split("".join(read_chunks(path))))):
            raise BadInput(f"{path} holds no text.")
        ids += [UNKNOWN_ID] * (-len(ids) % shape[0])
        return np.array(ids, np.int64).reshape(-1, shape[0])
