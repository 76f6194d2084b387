"""Cuts text into characters or words, and numbers them."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Unit: TypeAlias = Literal["char", "word"]

_WORD = re.compile(r"\S+|\n")


def tokenise(text: str, unit: Unit) -> list[str]:
    """A word is whatever stands between spaces. A line end is a word too."""
    return list(text) if unit == "char" else _WORD.findall(text)


def join_tokens(tokens: Iterable[str], unit: Unit) -> str:
    return "".join(tokens) if unit == "char" else re.sub(" ?\n ?", "\n", " ".join(tokens))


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
