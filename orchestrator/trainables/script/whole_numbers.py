"""The number that a pattern's group points at, read whole or not at all."""

import re

# `(\S+)` takes the punctuation around a number with it.
_OPENING, _CLOSING = "([{'\" ", ".,;:|%)]}'\" "
_SEPARATORS = r"[,_'\u00a0\u202f]"
_DIGITS_BEFORE = re.compile(r"(\d+\.\d*|\d+)\Z")
_SIGN_BEFORE = re.compile(r"(?<![\w.-])[-\u2212]\Z")
_REST = re.compile(rf"(\d|(\.|{_SEPARATORS})(?=\d)|\.?[eE][-+]?(?=\d))*([kKMG]\b)?")
_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}({_SEPARATORS}\d{{3}})+(\.\d*)?")
# 0,5 and 1.234,5 may be one number each.
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")


def whole_number(match: re.Match[str]) -> float | str:
    """The text, if it is no number."""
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
