"""`logs`: what a queued command, or a trial, has printed."""

import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.api.queueing import POLL_SECONDS, command_log, has_ended
from orchestrator.masking import masked
from orchestrator.store.files import read_if_present
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import LOG_FILE


def log_of(folder: Stored) -> AnyPath:
    log = command_log(folder)
    return log if folder.is_queued() or log.is_file() else folder.path / LOG_FILE


def printed(folder: Stored, follow: bool) -> Iterator[str]:
    """In whole lines until the end, so that no secret is cut in two."""
    folder.record()  # Its secrets become known.
    folder.recall_secrets()
    shown = 0
    while True:
        is_last = not follow or has_ended(folder)
        folder.outcome()  # And those that it has printed.
        new = _read_from(log_of(folder), shown)
        new = new if is_last else new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        if new:
            shown += len(new)
            yield masked(new.decode(errors="replace"))
        if is_last:
            return
        time.sleep(POLL_SECONDS)


def _read_from(path: AnyPath, offset: int) -> bytes:
    if not path.is_file() or path.stat().st_size <= offset:
        return b""
    if not isinstance(path, Path):
        return (read_if_present(path) or b"")[offset:]
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()
