"""The number that a pattern's group points at, read whole or not at all."""

import re
from itertools import islice

# `(\S+)` takes the punctuation around a number with it.
_OPENING, _CLOSING = "([{'\" ", ".,;:|%)]}'\" "
_SEPARATORS = r"[,_'\u00a0\u202f]"
_DIGITS_BEFORE = re.compile(r"(\d+\.\d*|\d+)\Z")
_SIGN_BEFORE = re.compile(r"(?<![\w.-])[-\u2212]\Z")
_REST = re.compile(rf"(\d|(\.|{_SEPARATORS})(?=\d)|\.?[eE][-+]?(?=\d))*([kKMG]\b)?")
_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}({_SEPARATORS}\d{{3}})+(\.\d*)?")
# 0,5 and 1.234,5 may be one number each.
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")
_ROUNDED = re.compile(r"[-+]?\d+(\.\d+)?[kKMG]")
_NOT_FINITE = re.compile(r"(?i)[-+]?\b(nan|inf(inity)?)\b")


def number_in(line: str, pattern: re.Pattern[str], may_diverge: bool) -> float | str | None:
    """The text, if it is no number, and None if the pattern does not match."""
    # A pattern for digits would pass over the line on which training diverges.
    if may_diverge and (words := list(islice(_NOT_FINITE.finditer(line), 50))):
        for digits in ("0.0", "0.0e+00"):
            shift, match = 0, pattern.search(_NOT_FINITE.sub(digits, line, len(words)))
            for word in words:
                if match and match.start(1) == word.start() + shift:
                    return float(word[0])
                shift += len(digits) - len(word[0])
    match = pattern.search(line)
    return _whole_number(match) if match and match[1] else None


def is_ambiguous(text: str) -> bool:
    """It is surely a number, as 0,5 and 1.2k are, so a ranking without it could be wrong."""
    return bool(_DECIMAL_COMMA.fullmatch(text) or _ROUNDED.fullmatch(text))


def _whole_number(match: re.Match[str]) -> float | str:
    line, (start, end) = match.string, match.span(1)
    if match[1][0].isdigit() or match[1][0] == ".":
        # A greedy `.*` leaves the group only the end of a number.
        if digits := _DIGITS_BEFORE.search(line, max(start - 40, 0), start):
            start = digits.start()
        is_spelt_out = "-(" in match.re.pattern
        if not is_spelt_out and _SIGN_BEFORE.search(line, max(start - 1, 0), start):
            start -= 1
    # Where the pattern goes on after its group, it has said where the number ends.
    own = line[start:end].replace("\u2212", "-").lstrip(_OPENING)
    rest = _REST.match(line, end) if end == match.end() and own[-1:] in "0123456789." else None
    text = (own + (rest[0] if rest else "")).rstrip(_CLOSING)
    if _GROUPED.fullmatch(text):
        text = re.sub(_SEPARATORS, "", text)
    elif "," in text[len(own) :] and not _DECIMAL_COMMA.fullmatch(text):
        text = text.partition(",")[0]  # A list, as in 0.5,0.25.
    try:
        return float(text)
    except ValueError:
        return text
