"""Dates and times as people write them, and the parts that a network learns from.

pandas reads only a stated format. Left to infer, it lost 5 of the 25 spellings under test, refused
offsets that change with summer time, took sizes such as 10-20 for dates, and gave a time of day or
a year of two digits a value that depends on today's date.
"""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from orchestrator.tables.columns.fitted import Counting, DateOrder
from orchestrator.tables.sheets.numerals import Floats
from orchestrator.tables.sheets.sheet import words

DAY = 86_400
_EPOCH = datetime.datetime(1970, 1, 1)
# Rounded, since the last bit of a sine differs between machines and a fingerprint must not.
_SINES = np.sin(np.radians(np.arange(360))).round(6)
_CLOCK = (
    r"(?i)^(?P<date>.*?)(?:^|T|,? +(?:at +)?)(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? *(?:(?P<half>[ap])\.?m\.?)?"
    r" *(?:Z|UTC|GMT|[A-Z]{2,3}T)?(?: ?[+-]\d\d(?::?\d\d)?)?(?P<year> \d{4})?$"
)
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/.年년] ?(\d\d?)(?:[-/.月월] ?(\d\d?)[日일.]?|[月월])|(\d{4})[-/M](\d\d)"
)
_YEAR_LAST = re.compile(r"(?:[^\W\d]+,? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_MONTH = re.compile(r"(\d\d?)/(\d{4})")
_QUARTER = re.compile(r"(?i)(\d{4})[- ]?Q([1-4])|Q([1-4])[- /]?(\d{4})")
# Of a column's words. Sales to date are no date.
_DAY_NAME = r"(.* )?(?<!to )(date|datum|fecha)|(date|datum|fecha) .*"
_MOMENT_NAME = (
    rf"{_DAY_NAME}|(.* )?(timestamp|datetime|unix|unixtime)( .*)?|(.* )?(at|ts|dt)"
    r"|time|epoch|created|updated"
)
# Up to data.version=2, any part of the name counted.
_IN_DAY_NAME = r"(?i)date|datum"
_IN_MOMENT_NAME = r"(?i)date|time|datum|fecha|epoch|created|updated|(\b|_)(at|ts|dt|day)$"


class _Words(parser.parserinfo):  # type: ignore[misc]
    # English, German, French, Spanish, Portuguese, Italian and Dutch.
    MONTHS = [
        tuple(names.split())
        for names in (
            "Jan January Januar janvier janv enero ene janeiro gennaio januari",
            "Feb February Februar février févr febrero fevereiro fev febbraio februari",
            "Mar March März Mär Mrz mars marzo março maart",
            "Apr April avril avr abril abr aprile",
            "May Mai mayo maio maggio mei",
            "Jun June Juni juin junio junho giugno",
            "Jul July Juli juillet juil julio julho luglio",
            "Aug August août agosto ago augustus",
            "Sep Sept September septembre septiembre setembro settembre",
            "Oct October Oktober Okt octobre octubre outubro ottobre",
            "Nov November novembre noviembre novembro",
            "Dec December Dezember Dez décembre déc diciembre dic dezembro dicembre",
        )
    ]
    JUMP = [*parser.parserinfo.JUMP, "de"]

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As POSIX does. dateutil's own answer changes with today's date."""
        return year if year > 99 or century_specified else year + (1900 if year > 68 else 2000)


_WORDS = _Words()


@dataclass(frozen=True)
class Dates:
    """Seconds since 1970 on the wall clock, or since midnight for a time alone. NaN is a gap."""

    seconds: Floats
    order: DateOrder | None = None
    counting: Counting | None = None


def by_order(texts: pa.Array) -> dict[DateOrder, Floats]:
    """The cells' seconds under each order, with NaN for a cell that is then no date."""
    orders: tuple[DateOrder, ...] = ("day_first", "month_first")
    with suppress(pa.ArrowInvalid):  # ISO 8601 is quick.
        return dict.fromkeys(orders, seconds_of(texts.cast(pa.timestamp("us"))))
    encoded = texts.fill_null("").dictionary_encode()
    distinct = pc.replace_substring_regex(encoded.dictionary, r"[\s\x{a0}\x{202f}]+", " ")
    clock = pc.extract_regex(distinct, _CLOCK)
    timed = np.asarray(clock.is_valid())
    date, hour, minute, second, half, year = (field.fill_null("") for field in clock.flatten())
    hours, minutes, seconds = (
        np.asarray(pc.replace_substring(pc.utf8_lpad(field, 1, "0"), ",", ".").cast(pa.float64()))
        for field in (hour, minute, second)
    )
    halves = np.asarray(pc.utf8_lower(half))
    hours = np.where(halves == "", hours, hours % 12 + 12 * (halves == "p"))
    dated = pc.binary_join_element_wise(date, year, pa.scalar("", date.type))
    days = pc.if_else(timed, dated, distinct).dictionary_encode()
    found = np.array([_day(text) for text in days.dictionary.to_pylist()])[np.asarray(days.indices)]
    found[timed & np.asarray(pc.equal(date, ""))] = 0
    found += (3600 * hours + 60 * minutes + seconds)[:, None]
    return dict(zip(orders, found[np.asarray(encoded.indices)].T, strict=True))


def by_format(texts: pa.Array, date_format: str) -> Floats:
    """The cells' seconds, with NaN for a cell of another form."""
    import pandas

    cells = texts.to_pandas().replace(["now", "today"], "")  # pandas takes these in any format.
    return seconds_of(pa.array(pandas.to_datetime(cells, format=date_format, errors="coerce")))


def doubt_about_years(texts: pa.Array, seconds: Floats, order_is_stated: bool) -> str | None:
    """Why dates with years of two digits may not be the `seconds` that they were read as."""
    if not len(texts) or pc.any(pc.match_substring_regex(texts, r"\d{4}")).as_py():
        return None
    first, last = np.fmin.reduce(seconds), np.fmax.reduce(seconds)
    if not order_is_stated:
        spelt = pc.replace_substring_regex(texts, r"^(\d\d[-/.]\d\d[-/.]\d\d)\b", r"20\1")
        # Days that are taken for years spread a few weeks over decades.
        if np.ptp(by_order(spelt)["day_first"]) < (last - first) / 2 and spelt != texts:
            return (
                f"'{texts[0]}' may have the year first. Give its form, as in "
                "\"data.date_format='%y/%m/%d'\", or set data.dates=day_first or month_first."
            )
    if first < _midnight(2000, 1, 1) and last >= _midnight(2050, 1, 1):
        return "years from 69 on are read as 19xx and earlier ones as 20xx, and it has both."
    return None


def seconds_of(stamps: pa.Array) -> Floats:
    """Of a column whose type is a date or a timestamp."""
    if getattr(stamps.type, "tz", None):
        stamps = pc.local_timestamp(stamps)
    whole = stamps.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return np.asarray(np.divide(whole.cast(pa.float64(), safe=False), 1e6))


def _day(text: str) -> tuple[float, float]:
    """Midnight of that day, were the day written first and were the month."""
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = match.groups()
        if mark == "." and len(text) < 8:  # Such as the version 1.2.10.
            return np.nan, np.nan
        full = _WORDS.convertyear(int(year))
        return _midnight(full, second, first), _midnight(full, first, second)
    found = np.nan
    if match := _YEAR_FIRST.fullmatch(text):
        found = _midnight(match[1] or match[4], match[2] or match[5], match[3] or 1)
    elif match := _MONTH.fullmatch(text):
        found = _midnight(match[2], match[1], 1)
    elif match := _QUARTER.fullmatch(text):
        found = _midnight(match[1] or match[4], 3 * int(match[2] or match[3]) - 2, 1)
    elif len(text) < 40 and re.search(r"\d{4}|\d\D+\d\d", text):
        spelt = re.findall(r"[^\W\d_]+", text)
        if any(map(_WORDS.month, spelt)):
            with suppress(ValueError, OverflowError):
                day = parser.parse(text, _WORDS, default=_EPOCH, ignoretz=True)
                found = (day - _EPOCH).total_seconds()
    return found, found


def _midnight(year: int | str, month: int | str, day: int | str) -> float:
    try:
        return (datetime.datetime(int(year), int(month), int(day)) - _EPOCH).total_seconds()
    except ValueError:
        return np.nan


def counting_of(name: str, values: Floats, loosely: bool) -> Counting | None:
    """How a column of plain numbers stands for dates, if it does."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if low >= 19_000_101 and high <= 21_001_231:
        valid = np.isnan(counted(values, "digits")) == np.isnan(values)
        return "digits" if valid.all() else None
    ranges: dict[Counting, tuple[float, float]] = {
        "seconds": (3e8, 4.2e9),
        "milliseconds": (3e11, 4.2e12),
        "days": (25_000, 55_000),
    }
    found = next((c for c, (least, most) in ranges.items() if least <= low <= high <= most), None)
    if loosely:
        named = re.search(_IN_DAY_NAME if found == "days" else _IN_MOMENT_NAME, name)
    else:
        named = re.fullmatch(_DAY_NAME if found == "days" else _MOMENT_NAME, " ".join(words(name)))
    return found if named else None


def counted(values: Floats, counting: Counting) -> Floats:
    """As seconds since 1970."""
    if counting == "digits":
        distinct, rows = np.unique(np.nan_to_num(values * (values % 1 == 0)), return_inverse=True)
        numbers = distinct.astype(np.int64).tolist()
        return np.array([_midnight(n // 10_000, n // 100 % 100, n % 100) for n in numbers])[rows]
    if counting == "days":
        return (values - 25_569) * DAY
    return values / 1000 if counting == "milliseconds" else values


def _since(seconds: Floats, part: str, whole: str) -> Floats:
    """How many of the unit `part` have passed since the `whole` began, in NumPy's letters."""
    days = np.nan_to_num(seconds // DAY).astype(np.int64)
    first = days.min()
    # Each day is looked up once, since NumPy's calendar is slow.
    span = np.arange(first, days.max() + 1).astype("M8[D]")
    passed = (span.astype(f"M8[{part}]") - span.astype(f"M8[{whole}]")).astype(np.float64)
    return np.asarray(passed[days - first] + 0 * seconds)


def _wave(share: Floats, start: int = 0) -> Floats:
    """A sine of the share of a turn, which begins `start` degrees in."""
    degrees = np.nan_to_num(share * 360).astype(np.int64)
    return np.asarray(_SINES[(degrees + start) % 360] + 0 * share)


# Each part, and the days that training must span for it to say more than the time does.
# Checkpoints depend on the names and the formulas.
PARTS: dict[str, tuple[Callable[[Floats], Floats], int]] = {
    "time": (lambda seconds: seconds, 0),
    "month": (lambda seconds: _since(seconds, "M", "Y"), 180),
    "season_sin": (lambda seconds: _wave(_since(seconds, "D", "Y") / 366), 180),
    "season_cos": (lambda seconds: _wave(_since(seconds, "D", "Y") / 366, 90), 180),
    "day": (lambda seconds: _since(seconds, "D", "M"), 90),
    "weekday": (lambda seconds: (seconds // DAY + 3) % 7, 7),
    "weekend": (lambda seconds: (seconds // DAY + 3) % 7 // 5, 7),
    "hour": (lambda seconds: seconds % DAY / 3600, 1),
    "hour_sin": (lambda seconds: _wave(seconds % DAY / DAY), 1),
    "hour_cos": (lambda seconds: _wave(seconds % DAY / DAY, 90), 1),
}
