"""Bytes as text. chardet finds a file's encoding, and `csv.Sniffer` its delimiter."""

import csv
import gzip
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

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
# Statistics cannot tell code pages apart by a table's few words, so only the user names another.
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CANDIDATES = ("ascii", "cp1252", "utf-8", "utf-8-sig", *_WIDE)
_SNIFFED_CHARACTERS = 1 << 13


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"'{encoding}' is no text encoding, as utf-8 and cp1252 are.") from None
    return encoding


Encoding = Annotated[Text, AfterValidator(_known)]


def encoding_of(content: bytes, otherwise: str) -> str:
    """The form of Unicode that the content is in, or `otherwise` if it shows none."""
    import chardet

    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
    return found if found and found.startswith("utf") else otherwise


def decode(
    content: bytes,
    source: object,
    encoding: str | None = None,
    advice: str = NAME_THE_ENCODING,
    warn: Callable[[str], None] = _log.warning,
) -> str:
    """Text that is not Unicode is in `encoding`. Without one, the user is told what is assumed."""
    codec = encoding_of(content, encoding or "cp1252")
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
        start = re.search(r"[^\0-\x7f]", text).start()  # type: ignore[union-attr]
        word = text[max(start - 10, 0) : start + 20]
        warn(
            f"{source} is not UTF-8, and is read as Windows-1252, which gives {word!r}. "
            f"Is that garbled? {advice}",
        )
    return text


def visible_files(folder: Path) -> list[Path]:
    """At any depth, in the order of their names."""
    found = (path for path in folder.rglob("[!.]*") if path.is_file())
    return sorted(path for path in found if "/." not in f"/{path.relative_to(folder).as_posix()}")


@contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """A file's bytes, through gzip if it is packed, whatever its name."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def delimiter_of(lines: Sequence[str], among: str = DELIMITERS) -> str:
    """The one of `among` that splits the first line, and the others alike."""
    sniffer = csv.Sniffer()
    sniffer.preferred = [mark for mark in among if mark in lines[0]] or [among[0]]
    try:
        sample = "".join(lines)[:_SNIFFED_CHARACTERS]
        return sniffer.sniff(sample, "".join(sniffer.preferred)).delimiter
    except csv.Error:  # There is one column, or uneven rows, which the reader then reports.
        return sniffer.preferred[0]
