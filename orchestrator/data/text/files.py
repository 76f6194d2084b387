"""Finds and reads plain text, whichever way it was saved."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import BadInput

_CHUNK = 1 << 22
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def text_files(path: Path, pattern: str, key: str) -> list[Path]:
    """A file, or the visible files under a folder, in the order of their names."""
    if not path.exists():
        raise BadInput(f"{key}: {path} does not exist.")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and file.match(pattern)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise BadInput(f"{key}: {path} holds no file that matches data.pattern ({pattern}).")
    return files


def normalised(text: str) -> str:
    """One spelling of line ends and of accents, and no byte-order marks."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The normalised text, in pieces that never end inside a word."""
    try:
        with path.open("rb") as raw:
            encoding = _encoding_of(raw.peek(4096)[:4096], encoding)
            file, tail = io.TextIOWrapper(raw, encoding), ""
            while chunk := file.read(_CHUNK):
                if "\0" in chunk:
                    raise BadInput(
                        f"{path} is not plain text. Unpack or convert it; in a folder, "
                        "data.pattern='*.txt' leaves other files out."
                    )
                chunk = tail + chunk
                end = max(chunk.rfind(" "), chunk.rfind("\n")) + 1
                yield normalised(chunk[:end])
                tail = chunk[end:]
            yield normalised(tail)
    except UnicodeError as error:
        reason = error.reason if isinstance(error, UnicodeDecodeError) else error
        raise BadInput(
            f"{path} is not {encoding} text ({reason}). Save it as UTF-8 or name its encoding, "
            "as in data.encoding=cp1252; in a folder, data.pattern='*.txt' leaves other files out."
        ) from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def _encoding_of(head: bytes, named: str | None) -> str:
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if known := marked or named:
        return known
    # UTF-16 without a mark shows in the zero bytes of its spaces, line ends and Latin letters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(head) / 40):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
