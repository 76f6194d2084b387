"""Numbers as people write them: 1234.5, 1.234,5, 1 234,5, $1,234.50 and 12%."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_OTHER_MARK = {".": ",", ",": "."}
_GROUPING = r" '\x{2019}\x{a0}\x{202f}"
_CURRENCIES = "$€£¥"
_SAMPLE_CELLS = 200


def by_decimal_mark(texts: pa.Array) -> dict[str, Floats]:
    """The cells' values under each mark, with NaN for a cell that is then no number.

    A mark that has been ruled out may be absent.
    """
    with suppress(pa.ArrowInvalid):
        if plain := _plain(texts):
            return plain
    encoded = texts.dictionary_encode(null_encoding="encode")
    distinct, rows = encoded.dictionary, encoded.indices.to_numpy()
    scale = np.where(_flags(pc.ends_with(distinct, "%")), 100, 1)
    distinct = pc.replace_substring(pc.utf8_rtrim(distinct, "%"), "\u2212", "-")
    if sign := next((sign for sign in _CURRENCIES if _holds(distinct, sign)), None):
        distinct = pc.replace_substring(distinct, sign, "")
    distinct = pc.utf8_trim_whitespace(distinct)
    return {mark: (_spelled(distinct, mark) / scale)[rows] for mark in _OTHER_MARK}


def _plain(texts: pa.Array) -> dict[str, Floats] | None:
    """The quick way, for a column with no grouping and no doubt about its mark."""
    sample = texts.drop_null()[:_SAMPLE_CELLS] if texts.null_count else texts[:_SAMPLE_CELLS]
    marks = [mark for mark in _OTHER_MARK if pc.all(_is_number(sample, mark)).as_py()]
    if len(marks) == 1 and not _holds(texts, _OTHER_MARK[marks[0]]):
        return {marks[0]: _floats(pc.replace_substring(texts, ",", ".") if "," in marks else texts)}
    if len(marks) == 2 and not any(_holds(texts, mark) for mark in marks):
        return dict.fromkeys(marks, _floats(texts))
    return None


def _is_number(texts: pa.Array, mark: str) -> pa.Array:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING}]\d{{3}})+)"
    pattern = rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    return pc.match_substring_regex(texts, pattern)


def _spelled(texts: pa.Array, mark: str) -> Floats:
    numbers = pc.if_else(_is_number(texts, mark), texts, None)
    numbers = pc.replace_substring_regex(numbers, f"[{_OTHER_MARK[mark]}{_GROUPING}]", "")
    return _floats(pc.replace_substring(numbers, ",", "."))


def _holds(texts: pa.Array, character: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, character)).as_py())


def _flags(booleans: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(booleans.fill_null(False))


def _floats(texts: pa.Array) -> Floats:
    return np.asarray(texts.cast(pa.float64()))
