"""Writes that survive a crash: a reader sees the old content or the new, never a part."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STAGING_PREFIX = ".partial-"


def write_synced(path: Path, content: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    aside = _aside(path)
    try:
        write_synced(aside, content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` if the block ends well."""
    aside = _aside(path)
    aside.mkdir(parents=True)
    try:
        yield aside
        sync_folder(aside)
        remove_folder(path)
        aside.rename(path)
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    sync_folder(path.parent)


def remove_folder(path: Path) -> None:
    """Renames first, so that a crash cannot leave half a folder under its real name."""
    aside = _aside(path)
    try:
        path.rename(aside)
    except FileNotFoundError:
        return
    shutil.rmtree(aside)


def remove_leftovers(folder: Path) -> None:
    """Clears what a killed writer left. The caller must be the folder's only writer."""
    for path in folder.glob(f"{_STAGING_PREFIX}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _aside(path: Path) -> Path:
    return path.with_name(_STAGING_PREFIX + secrets.token_hex(6))
