"""A file or folder that may be local or in S3."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from orchestrator.store.backends.mounts import is_on_network
from orchestrator.store.backends.objects import ObjectPath

Place: TypeAlias = Path | ObjectPath


def place_of(text: str) -> Place:
    """An absolute path, or an s3:// address."""
    if "://" in text:
        return ObjectPath.parse(text)
    return Path(os.path.abspath(os.path.expanduser(text)))


@contextmanager
def local_copy(file: Place) -> Iterator[Path]:
    """The file under its own name, for a library that takes only local paths."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as aside:
        Path(aside, file.name).write_bytes(file.read_bytes())
        yield Path(aside, file.name)


def is_remote(place: Place) -> bool:
    """Whether the kernel's locks, and so SQLite, cannot be relied on there."""
    return isinstance(place, ObjectPath) or is_on_network(place)
