"""A text file's content as UTF-8, however it was saved."""

import codecs
import gzip
import zlib
from pathlib import Path

from orchestrator.data.limits import require_unpackable
from orchestrator.errors import BadInput

# UTF-32's mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_utf8(path: Path) -> bytes:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = _gunzip(path)
    if content.startswith(_WORKBOOKS):
        raise BadInput(f"{path} is a workbook or a zip archive. Save the table as CSV or Parquet.")
    try:
        content = _transcoded(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{path}, line {line}: the file is cut, mixes encodings, or is not in UTF-8, UTF-16 "
            "or Windows-1252. Save it as UTF-8."
        ) from None
    if b"\0" in content:
        raise BadInput(f"{path} is not text. A table is a CSV, TSV or Parquet file.")
    # Ctrl-Z ends some files from Windows.
    return content.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")


def _transcoded(content: bytes) -> bytes:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return content.decode(encoding).encode()
    for zeros, encoding in ((content[1:200:2], "utf-16-le"), (content[:200:2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return content.decode(encoding).encode()
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError:
        # Windows-1252 seldom forms a valid UTF-8 sequence by chance.
        text = content.decode(errors="replace")
        invalid = text.count("\ufffd")
        if len(text) - len(text.encode("ascii", "ignore")) - invalid > invalid / 10:
            raise
        return content.decode("cp1252").encode()
    return content


def _gunzip(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            # Nothing is kept until the size is known.
            while file.read(1 << 22):
                require_unpackable(file.tell(), path, "Unpack it first.")
            file.rewind()
            return file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{path} is cut or corrupt ({error}). Get it again.") from None
