"""Bytes as text. chardet finds a file's encoding, and `csv.Sniffer` its delimiter."""

import bz2
import codecs
import csv
import gzip
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from orchestrator.errors import BadInput
from orchestrator.schema import Text

_log = logging.getLogger(__name__)

# A tie goes to the first, since cells hold commas more often than tabs.
DELIMITERS = "\t;|,"
NAME_THE_ENCODING = (
    "Save it as UTF-8 or name its encoding, as in data.encoding=cp1252 (Western), cp1251 "
    "(Cyrillic), cp932 (Japanese) or cp949 (Korean)."
)
# As `data.encoding` in a run that 0.1.0 stored: it took any file but Unicode for Windows-1252.
UNCHECKED = "unchecked"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp850", "cp874"),
    *("cp1257", "cp932", "cp949", "gb18030", "big5", "mac-roman"),
)
# Of 129 made-up lists of a few words, chardet's first choice garbled 2, both in a tie.
_MARGIN = 1.1
_JUDGED_BYTES = 1 << 18
_SNIFFED_CHARACTERS = 1 << 13
_CHECKED_BYTES = 1 << 20
_PACKED: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# What reading from a file that is cut or corrupt raises, besides OSError.
UNPACKING_ERRORS = (EOFError, zlib.error, lzma.LZMAError)


def _known(encoding: str) -> str:
    try:
        "a".encode("ascii" if encoding == UNCHECKED else encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"'{encoding}' is no text encoding, as utf-8 and cp1252 are.") from None
    return encoding


Encoding = Annotated[Text, AfterValidator(_known)]


def encoding_of(content: bytes, named: str | None, otherwise: str = "utf-8") -> str:
    """The form of Unicode that the content is in, or else the encoding that the user named."""
    import chardet

    among = ("ascii", "cp1252", *_UNICODE)
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=among, compat_names=False
    )["encoding"]
    if found and found.startswith("utf"):
        return found
    return named if named and named != UNCHECKED else otherwise


def decode(
    content: bytes,
    source: object,
    encoding: str | None = None,
    advice: str = NAME_THE_ENCODING,
    warn: Callable[[str], None] = _log.warning,
) -> str:
    """Text that is not Unicode is in `encoding`. Without one it is Western, or it is refused."""
    codec = encoding_of(content, encoding, "cp1252")
    try:
        text = content.decode(codec)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise BadInput(
            f"{source}, line {line}: the file is cut, mixes encodings, or is not {codec}. {advice}"
        ) from None
    if "\0" in text:
        raise BadInput(f"{source} is not text.")
    if codec == "cp1252" and not encoding and not text.isascii():
        words = _telling_words(text)
        shown = repr(words[:30])
        if not _is_western(words):
            raise BadInput(f"{source} is not UTF-8, and may be misread, as in {shown}. {advice}")
        warn(f"{source} is read as Windows-1252, as in {shown}. If that is wrong: {advice}")
    return text


def _is_western(words: str) -> bool:
    """Whether this reading clearly beats every other. chardet only confirms, and picks no other.

    Its confidence in a table's few words stays below 0.3, and its free guess garbled 32 of 102.
    """
    import chardet

    raw, best = words.encode("cp1252"), {True: 0.0, False: 0.0}
    for found in chardet.detect_all(
        raw, ignore_threshold=True, include_encodings=("utf-8", *_CODE_PAGES), compat_names=False
    ):
        alike = raw.decode(found["encoding"] or "ascii", "replace") == words
        best[alike] = max(best[alike], found["confidence"])
    # Signs such as € belong to no language, so they always tie.
    margin = _MARGIN if any(c.isalpha() and not c.isascii() for c in words) else 1
    return best[True] > 0 and best[True] >= margin * best[False]


def mended(text: str, source: object, advice: str, warn: Callable[[str], None]) -> str:
    """`decode` for a piece of a stream that was read as UTF-8 with `surrogateescape`."""
    if text.isascii() or not re.search(r"[\udc80-\udcff]", text):
        return text
    return decode(text.encode(errors="surrogateescape"), source, None, advice, warn)


def _telling_words(text: str) -> str:
    """The first distinct words that are not ASCII. A table's numbers would drown them."""
    start = max(re.search(r"[^\0-\x7f]", text).start() - 30, 0)  # type: ignore[union-attr]
    words = re.split(r"[\s,;|]", text[start : start + _JUDGED_BYTES], flags=re.ASCII)
    return " ".join(word for word in dict.fromkeys(words) if not word.isascii())


def as_utf8(
    content: bytes, source: object, encoding: str | None, warn: Callable[[str], None]
) -> bytes:
    """`decode` for a reader of bytes. Plain UTF-8 is not copied, and takes a third of the time."""
    unnamed = encoding in (None, UNCHECKED)
    if unnamed and b"\0" not in content and (content.isascii() or _is_utf8(content)):
        return content.removeprefix(codecs.BOM_UTF8)
    return decode(content, source, encoding, warn=warn).encode()


def _is_utf8(content: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with suppress(UnicodeDecodeError):
        for start in range(0, len(content), _CHECKED_BYTES):
            end = start + _CHECKED_BYTES
            decoder.decode(content[start:end], final=end >= len(content))
        return True
    return False


@contextmanager
def open_unpacked(path: Path) -> Iterator[Any]:
    """A file's bytes, through gzip, bzip2 or xz if it is packed, whatever its name."""
    with path.open("rb") as file:
        head = file.peek(10)
        unpack = next((opener for mark, opener in _PACKED.items() if re.match(mark, head)), None)
        yield unpack(file) if unpack else file


def delimiter_of(lines: Sequence[str], among: str = DELIMITERS) -> str:
    """The one of `among` that splits the first line, and the others alike."""
    sniffer = csv.Sniffer()
    sniffer.preferred = [mark for mark in among if mark in lines[0]] or [among[0]]
    try:
        sample = "".join(lines)[:_SNIFFED_CHARACTERS]
        return sniffer.sniff(sample, "".join(sniffer.preferred)).delimiter
    except csv.Error:  # There is one column, or uneven rows, which the reader then reports.
        return sniffer.preferred[0]
