"""Finds and reads plain text, whichever way it was saved."""

import io
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.data.plain_text import NAME_THE_ENCODING, encoding_of, mended
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput

_CHUNK = 1 << 22
_ADVICE = f"{NAME_THE_ENCODING} In a folder, data.pattern='*.txt' leaves other files out."


def text_files(path: Path, pattern: str, key: str) -> list[Path]:
    """A file, or the visible files under a folder, in the order of their names."""
    if not path.exists():
        raise BadInput(f"{key}: {path} does not exist.")
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("[!.]*") if file.is_file() and file.match(pattern))
    if not (files := sorted(f for f in found if "/." not in f"/{f.relative_to(path).as_posix()}")):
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
            named, encoding = encoding, encoding_of(raw.peek(), encoding)
            errors = "surrogateescape" if not named and encoding == "utf-8" else "strict"
            file, tail = io.TextIOWrapper(raw, encoding, errors), ""
            while chunk := file.read(_CHUNK):
                if "\0" in chunk:
                    raise BadInput(
                        f"{path} is not plain text. Unpack or convert it; in a folder, "
                        "data.pattern='*.txt' leaves other files out."
                    )
                chunk = tail + mended(chunk, path, _ADVICE, partial(tell, str(path)))
                end = max(chunk.rfind(" "), chunk.rfind("\n")) + 1
                yield normalised(chunk[:end])
                tail = chunk[end:]
            yield normalised(tail)
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise BadInput(f"{path} is not {encoding} text ({reason}). {_ADVICE}") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
