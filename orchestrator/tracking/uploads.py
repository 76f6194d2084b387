"""What MLflow gets of a folder's artifacts."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.masking import known_secrets, masked_file
from orchestrator.store.paths import AnyPath, local_copy

_LARGEST_TEXT = 32 << 20
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".env", ".sh", ".diff", ".patch", ".log")


@contextmanager
def without_secrets(path: AnyPath) -> Iterator[Path]:
    """The file itself, a masked copy, or a note in the place of one that cannot be masked."""
    with local_copy(path) as file:
        if not (file.suffix in _SETTINGS or _holds_a_secret(file)):
            yield file
            return
        name, text = file.name, _text_of(file)
        if text is not None:
            text = masked_file(name, text, by_name=file.suffix in _SETTINGS)
        elif _holds_a_secret(file):
            name, text = f"{name}.withheld.txt", f"{path} holds a secret, so it stays there.\n"
        else:
            yield file
            return
        with tempfile.TemporaryDirectory() as aside:
            (copy := Path(aside, name)).write_bytes(text.encode(errors="replace"))
            yield copy


def _holds_a_secret(file: Path) -> bool:
    if not (known := known_secrets()) or not file.stat().st_size:
        return False
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return any(view.find(value.encode(errors="replace")) >= 0 for value in known)


def _text_of(file: Path) -> str | None:
    if file.stat().st_size > _LARGEST_TEXT:
        return None
    try:
        return file.read_bytes().decode()
    except UnicodeError:
        return None
