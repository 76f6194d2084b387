"""Locks that the operating system releases when their holder dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import BadInput


@contextmanager
def exclusive(path: Path, refusal: str, wait_seconds: float) -> Iterator[None]:
    """Holds `path`, or raises `refusal` once it has been taken for `wait_seconds`."""
    deadline = time.monotonic() + wait_seconds
    with path.open("ab") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise BadInput(refusal)
            time.sleep(0.02)
        yield


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
