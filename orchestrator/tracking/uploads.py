"""What MLflow gets of a folder's artifacts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.masking import known_secrets_in, masked_file
from orchestrator.run.output import plain
from orchestrator.store.paths import AnyPath, local_copy

_LARGEST_TEXT = 32 << 20
_LOG_END_BYTES = 1 << 20
_LEFT_OUT = b"\n[The run's folder has the output that is left out here.]\n"
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".env", ".sh", ".diff", ".patch", ".log")


@contextmanager
def without_secrets(path: AnyPath) -> Iterator[Path]:
    """The file itself, a masked copy, or a note in the place of one that cannot be masked."""
    with local_copy(path) as file:
        if not (file.suffix in _SETTINGS or known_secrets_in(file)):
            yield file
            return
        name, text = file.name, _text_of(file)
        if text is not None:
            text = masked_file(name, text, by_name=file.suffix in _SETTINGS)
        elif known_secrets_in(file):
            name, text = f"{name}.withheld.txt", f"{path} holds a secret, so it stays there.\n"
        else:
            yield file
            return
        with tempfile.TemporaryDirectory() as aside:
            (copy := Path(aside, name)).write_bytes(text.encode(errors="replace"))
            yield copy


@contextmanager
def log_excerpt(path: AnyPath) -> Iterator[Path]:
    """A masked copy of a program's output. Of a long one, the start and the end."""
    with local_copy(path) as file, file.open("rb") as log, tempfile.TemporaryDirectory() as aside:
        data = log.read(_LOG_END_BYTES)
        if (size := file.stat().st_size) > 2 * _LOG_END_BYTES:
            # Whole lines, since a secret that is cut in two would not be recognised.
            log.seek(size - _LOG_END_BYTES)
            start, end = (part.splitlines(keepends=True) for part in (data, log.read(len(data))))
            data = b"".join([*start[:-1], _LEFT_OUT, *end[1:]])
        else:
            data += log.read(_LOG_END_BYTES)
        text = masked_file(file.name, plain(data.decode(errors="replace")))
        (copy := Path(aside, path.name)).write_bytes(text.encode(errors="replace"))
        yield copy


def _text_of(file: Path) -> str | None:
    if file.stat().st_size > _LARGEST_TEXT:
        return None
    try:
        return file.read_bytes().decode()
    except UnicodeError:
        return None
