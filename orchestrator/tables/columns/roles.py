"""What a column is for: why one is left out, and whether one gives the label away."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.splitting import Indices
from orchestrator.tables.columns.cells import Categories
from orchestrator.tables.sheets.numerals import Floats
from orchestrator.tables.sheets.sheet import words

IDENTIFIER, COUNTER, FREE_TEXT = "an identifier", "a counter", "free text"
TOO_MANY = "too many different values"

_ID_NAME = re.compile(r"(.*[\W_])?id|index|unnamed: \d+|__index_level_\d+__")
_NUMBER_WORDS = {"no", "nr", "num", "number", "nummer", "numero", "code", "key", "idx", "#"}
# Of a column's words. An atomic number and the votes for no are measures.
_ROW_NAME = re.compile(
    r"(.* )?(nr|nummer|idx|#)|row|sno"
    r"|(row|line|record|serial|s|sr|sl|order|account|customer|patient) ?(no|num|number)"
)
_TIME_WORD = re.compile(r"(second|minute|hour|day|week|month|year|time|age|step|epoch)s?")
_SUBJECTS = {"subject", "patient", "participant", "user", "customer", "speaker"}
_FEWEST_ROWS_TO_JUDGE = 20
_ROWS_TO_SCORE = 5000


def named_as_identifier(name: str) -> bool:
    return "id" in words(name) or bool(_ID_NAME.fullmatch(name.casefold()))


def is_first_identifier(name: str, values: Floats) -> bool:
    """The rule of data.version=1, which goes by the name."""
    named = _ID_NAME.fullmatch(name.casefold())
    if not (named or name.casefold().endswith("id")) or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    # PassengerId counts the rows, and paid does not.
    counts_rows = distinct == len(values) and np.ptp(values) < 2 * distinct
    return bool(distinct > len(values) / 2 if named else counts_rows)


def is_identifier(name: str, values: Floats) -> bool:
    """Only its name can say so: a measure may count up just as a row's number does."""
    named = named_as_identifier(name)
    said = " ".join(words(name))
    # Such as No. or PASSENGERID, which need the numbers to bear them out.
    hinted = said in _NUMBER_WORDS or re.search(r"\w{4}id$", said)
    if not (named or _ROW_NAME.fullmatch(said) or (hinted and counts_rows(values))):
        return False
    known = values[~np.isnan(values)]
    return not (known % 1).any() and len(np.unique(known)) > len(known) * (0.5 if named else 0.98)


def names_time(name: str) -> bool:
    return any(map(_TIME_WORD.fullmatch, words(name)))


def counts_rows(values: Floats) -> bool:
    """Whole numbers that rise or fall with the rows, with few left out."""
    steps = np.diff(values)
    ordered = (steps > 0).all() or (steps < 0).all()
    return bool(ordered and not (values % 1).any() and np.ptp(values) < 3 * len(values))


def why_no_measure(name: str, values: Floats) -> str | None:
    """The rule of data.version=2, which goes by how the numbers look."""
    named = named_as_identifier(name)
    head = values[:1000][~np.isnan(values[:1000])]
    if (head % 1).any() or (not named and len(np.unique(head)) < 0.9 * len(head)):
        return None
    known = values[~np.isnan(values)]
    if (known != np.floor(known)).any() or not len(known):
        return None
    count, distinct, low, high = len(known), len(np.unique(known)), known.min(), known.max()
    if is_first_identifier(name, values) or (named and distinct > count / 2):
        return IDENTIFIER
    steps = np.diff(known)
    ordered = bool((steps > 0).all() or (steps < 0).all())
    if distinct < 0.98 * count or count < 10 or 1500 <= low <= high <= 2200:  # The last are years.
        return None
    # With rows deleted, or the file sorted another way, most numbers of the range still occur.
    if high - low < (count * 1.25 if count >= _FEWEST_ROWS_TO_JUDGE else count):
        return COUNTER
    if count < _FEWEST_ROWS_TO_JUDGE or low < 0:
        return None
    if ordered and high - low < 3 * count:
        return COUNTER
    if _NUMBER_WORDS.intersection(words(name)[-1:]):
        return IDENTIFIER
    # Account numbers have one length, where amounts vary and are rounded.
    digits = len(str(int(low)))
    serial = digits >= 12 or (digits >= 7 and high < 1.05 * low) or (digits >= 8 and ordered)
    rounded = not (known % 10).any()
    return IDENTIFIER if serial and digits == len(str(int(high))) and not rounded else None


def is_code(name: str, values: Floats) -> bool:
    """A number such as store_id names a thing, so its size means nothing."""
    return "id" in words(name) and not np.nan_to_num(values % 1).any()


def names_subjects(name: str, values: Categories) -> bool:
    """Whether it looks like a patient or a customer who has several rows."""
    named = named_as_identifier(name) or _SUBJECTS.intersection(words(name))
    return bool(named) and 10 <= len(values.keys) < len(values.codes)


def why_no_category(texts: pa.Array) -> str | None:
    """For a column whose values hardly repeat. `texts` is a sample."""
    texts = texts.drop_null()
    distinct = texts.unique()
    if len(texts) < 10 or len(distinct) < len(texts) / 2:
        return None
    spaces = pc.mean(pc.count_substring(distinct, " ")).as_py()
    # Chinese and Japanese have no spaces, and three bytes to a character.
    if (spaces >= 3 or pc.mean(pc.binary_length(distinct)).as_py() > 45) and _is_prose(distinct):
        return FREE_TEXT
    if len(distinct) < 0.98 * len(texts):
        return None
    return IDENTIFIER if len(distinct) == len(texts) and not spaces else TOO_MANY


def _is_prose(texts: pa.Array) -> bool:
    return bool(pc.mean(pc.match_substring_regex(texts, r"\pL \pL|\p{Lo}{4}")).as_py() > 0.5)


class Leaks:
    """Finds a column that tells the label alone: sorted by it, neighbours have the same label."""

    def __init__(self, targets: NDArray[Any], rows: Indices) -> None:
        # Shuffled, since rows that tie would otherwise show the order of the file.
        drawn = np.random.default_rng(0).choice(len(rows), min(len(rows), _ROWS_TO_SCORE), False)
        self._rows = rows[drawn]
        self._targets = targets[self._rows].reshape(-1)

    def by(self, values: Floats | Categories) -> bool:
        column = (values.codes if isinstance(values, Categories) else values)[self._rows]
        order = np.argsort(column, kind="stable")
        compared = np.diff(column[order]) == 0
        if not isinstance(values, Categories) and compared.mean() < 0.5:
            compared[:] = True
        if compared.sum() < max(len(column) / 2, _FEWEST_ROWS_TO_JUDGE):
            return False
        steps, targets = np.diff(self._targets[order])[compared], self._targets
        if targets.dtype.kind == "f":
            return bool(np.mean(steps**2) / 2 < 0.005 * targets.var())
        shares = np.bincount(targets) / len(targets)
        by_chance = (1 - shares @ shares) * len(steps)
        borders = (np.count_nonzero(shares) - 1) * compared.all()
        return bool(by_chance >= 10 and np.count_nonzero(steps) - borders <= 0.02 * by_chance)
