"""Numbers as people write them: 1234.5, 1.234,5, 1 234,5, $1,234.50, (12.50), 74 bhp and 12%."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# What spreadsheets, pandas and databases write where they have no value, in lower case.
ERRORS = (
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!"),
    *("#nv", "#wert!", "#zahl!", "#bezug!", "<na>", "\\n"),
)
# Gaps among numbers. Among text, these may well be categories. The first are data.version=1's.
FIRST_NO_NUMBER = (*("na", "n/a", "#n/a", "nan", "null", "none"), *"?.-\u2013\u2014", "--")
NO_NUMBER = (
    *FIRST_NO_NUMBER,
    *ERRORS,
    *(
        "unknown",
        "missing",
        "not available",
        "no data",
        "n.a.",
        "n.a",
        "nil",
        "(null)",
        "(blank)",
        "..",
        "...",
    ),
)
# The unit of a column such as 950, 1.2K, 3M.
_SHORTENED = "K, M or B"
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9}

_OTHER_MARK = {".": ",", ",": "."}
_GROUPING = r" '\x{2019}\x{a0}\x{202f}"
_CURRENCIES = "$€£¥"
_CODES = "usd|eur|gbp|jpy|chf|cad|aud|inr|brl|cny|rmb|sek|nok|dkk|pln|mxn|zar|rub|rs|rp|rm|kr|zł"
_SPACE = r"[\s\x{a0}\x{202f}]*"
_WITH_UNIT = (
    rf"(?i)^(?P<sign>[+-]?){_SPACE}(?P<before>[a-z]{{0,3}}\p{{Sc}}|(?:{_CODES})\.?)?{_SPACE}"
    rf"(?P<number>[+-]?[.,]?\d(?:[\d.,{_GROUPING}]*\d)?(?:e[+-]?\d+)?){_SPACE}"
    r"(?P<after>[\pL\p{Sc}°‰/\"][\pL\p{Sc}°/²³^. ]{0,14}[23]?)?$"
)
_SAMPLE_CELLS = 200


def plain_numbers(column: pa.ChunkedArray) -> tuple[Floats, str] | None:
    """The quick way for text such as -12.5: its values, and its decimal mark if it has one."""
    if not (pa.types.is_string(column.type) and len(head := column[:_SAMPLE_CELLS].drop_null())):
        return None
    point, comma = (pc.all(_is_number(head, mark)).as_py() for mark in ".,")
    with suppress(pa.ArrowInvalid):
        if point and comma:  # No cell so far has a mark, or it may group thousands.
            return np.asarray(column.cast(pa.int64()).cast(pa.float64(), safe=False)), ""
        if point:
            return np.asarray(column.cast(pa.float64())), "."
    return None


def unit_of(texts: pa.Array) -> str:
    """The currency or the unit that most cells have, if any."""
    sample = texts.drop_null()
    units = _split(_without_brackets(sample[:: len(sample) // _SAMPLE_CELLS + 1]))[1].to_pylist()
    counts = Counter(filter(None, units))
    shortened = {unit.lstrip(_CURRENCIES) for unit in counts} - {""}
    # Beside 5k, 400m is more likely a distance than millions.
    metres = pc.any(pc.match_substring_regex(sample[:_SAMPLE_CELLS], r"^\d{3,} ?m$")).as_py()
    if shortened <= _MULTIPLES.keys() and ("k" in shortened or len(shortened) > 1) and not metres:
        return _SHORTENED if counts.total() > 1 else ""
    unit, count = counts.most_common(1)[0] if counts else ("", 0)
    # A letter after a few of the numbers is a slip, or part of a code.
    return unit if count > len(units) / 2 or (unit and not re.search(r"[^\W\d]", unit)) else ""


def by_decimal_mark(texts: pa.Array, unit: str = "", accounting: bool = True) -> dict[str, Floats]:
    """The cells' values under each mark, with NaN for a cell that is then no number.

    A mark that has been ruled out may be absent. With `accounting`, (5) and 5- are negative.
    """
    with suppress(pa.ArrowInvalid):
        if plain := _plain(texts):
            return plain
    encoded = texts.dictionary_encode(null_encoding="encode")
    distinct, rows = encoded.dictionary, encoded.indices.to_numpy()
    distinct = _without_brackets(_narrow(distinct)) if accounting else distinct
    scale = np.where(_flags(pc.ends_with(distinct, "%")), 100.0, 1.0)
    distinct = pc.replace_substring(pc.utf8_rtrim(distinct, "%"), "\u2212", "-")
    if unit:
        numbers, units = _split(distinct)
        if unit == _SHORTENED:
            units = pc.utf8_ltrim(units, _CURRENCIES)
            for letter, multiple in _MULTIPLES.items():
                scale[_flags(pc.equal(units, letter))] /= multiple
        allowed = pa.array(["", *_MULTIPLES] if unit == _SHORTENED else [unit], units.type)
        distinct = pc.if_else(pc.is_in(units, allowed), numbers, distinct)
    elif sign := next((sign for sign in _CURRENCIES if _holds(distinct, sign)), None):
        distinct = pc.replace_substring(distinct, sign, "")
    distinct = pc.utf8_trim_whitespace(distinct)
    return {m: (_spelled(distinct, m, lakhs=accounting) / scale)[rows] for m in _OTHER_MARK}


def _narrow(texts: pa.Array) -> pa.Array:
    """Full-width numerals as plain ones. Other cells stay, since 5² would become 52."""
    wide = pc.match_substring_regex(texts, r"^[\x{ff01}-\x{ff19}\x{2212} -9]+$")
    return pc.if_else(wide, pc.utf8_normalize(texts, "NFKC"), texts)


def _without_brackets(texts: pa.Array) -> pa.Array:
    texts = pc.replace_substring(texts, "\u2212", "-")
    texts = pc.replace_substring_regex(texts, r"^([^\d(-]{0,4})\(\s*([^()-]+?)\s*\)$", r"-\1\2")
    return pc.replace_substring_regex(texts, r"^([\d.,]*[.,]\d+)-$", r"-\1")


def _split(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's number and its unit, or null. A unit is the same in the plural."""
    sign, before, number, after = pc.extract_regex(texts, _WITH_UNIT).flatten()
    nothing = pa.scalar("", texts.type)
    unit = pc.utf8_lower(pc.binary_join_element_wise(before, after, nothing))
    unit = pc.replace_substring_regex(pc.utf8_rtrim(unit, ". "), r"(\pL\pL)s$", r"\1")
    return pc.binary_join_element_wise(sign, number, nothing), unit


def _plain(texts: pa.Array) -> dict[str, Floats] | None:
    """The quick way, for a column with no grouping and no doubt about its mark."""
    sample = texts.drop_null()[:_SAMPLE_CELLS] if texts.null_count else texts[:_SAMPLE_CELLS]
    marks = [mark for mark in _OTHER_MARK if pc.all(_is_number(sample, mark)).as_py()]
    if len(marks) == 1 and not _holds(texts, _OTHER_MARK[marks[0]]):
        return {marks[0]: _floats(pc.replace_substring(texts, ",", ".") if "," in marks else texts)}
    if len(marks) == 2 and not any(_holds(texts, mark) for mark in marks):
        return dict.fromkeys(marks, _floats(texts))
    return None


def _is_number(texts: pa.Array, mark: str, lakhs: bool = False) -> pa.Array:
    indian = r"|[1-9]\d?(,\d\d)+,\d{3}" * (lakhs and mark == ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING}]\d{{3}})+{indian})"
    pattern = rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    return pc.match_substring_regex(texts, pattern)


def _spelled(texts: pa.Array, mark: str, lakhs: bool) -> Floats:
    numbers = pc.if_else(_is_number(texts, mark, lakhs), texts, None)
    numbers = pc.replace_substring_regex(numbers, f"[{_OTHER_MARK[mark]}{_GROUPING}]", "")
    return _floats(pc.replace_substring(numbers, ",", "."))


def _holds(texts: pa.Array, character: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, character)).as_py())


def _flags(booleans: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(booleans.fill_null(False))


def _floats(texts: pa.Array) -> Floats:
    return np.asarray(texts.cast(pa.float64()))
