"""Locks that end with their holder: `FileLock` on a local disk, and a lease on shared storage."""

import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import Locked
from orchestrator.store.leases import is_leased, leased
from orchestrator.store.paths import AnyPath, is_local, is_network_folder

# In an output_dir that other machines mount. It makes the machine that exports it take leases too.
# They are not taken everywhere, since one cannot be written on a full disk, where `rm` must work.
SHARED_MARK = ".shared"
# From a trial's lock up to its output_dir.
_LEVELS_TO_OUTPUT_DIR = 5
_WATCH_SECONDS = 1.0


@contextmanager
def exclusive(
    path: AnyPath,
    refusal: str,
    wait_seconds: float,
    notify: Callable[[str], None] = lambda text: None,
    is_brief: bool = False,
) -> Iterator[None]:
    """Holds `path`, or raises `refusal` once it has been taken for `wait_seconds`.

    A brief hold is over before a watcher would first look, and so spares that thread.
    """
    with ExitStack() as stack:
        if is_local(path):
            path.open("ab").close()  # FileLock would make a missing folder anew.
            try:
                stack.enter_context(FileLock(path, wait_seconds, thread_local=False))
            except Timeout:
                raise Locked(refusal) from None
            if not _is_marked(path):
                with nullcontext() if is_brief else _leased_once_marked(path):
                    yield
                return
        with leased(path, refusal, wait_seconds, notify):
            yield


@contextmanager
def _leased_once_marked(path: AnyPath) -> Iterator[None]:
    """Another machine may mount the folder while the lock is held, and sees only leases."""
    released = threading.Event()

    def watch() -> None:
        while not released.wait(_WATCH_SECONDS):
            # The other machine may hold the lease, or the folder be busy. The next turn retries.
            with suppress(OSError, Locked):
                if _is_marked(path):
                    with leased(path, "", 0, lambda text: None):
                        released.wait()

    watcher = threading.Thread(target=watch, name="lock", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        released.set()
        watcher.join(_WATCH_SECONDS)


def is_held(path: AnyPath) -> bool:
    if not is_local(path):
        return is_leased(path)
    return _is_locked(path) or (_is_marked(path) and is_leased(path))


def mark_if_mounted(output_dir: AnyPath) -> None:
    if is_network_folder(output_dir):
        output_dir.mkdir(parents=True, exist_ok=True)
        if not (output_dir / SHARED_MARK).exists():
            in_use = any(output_dir.glob("*/*/driver.lock"))
            (output_dir / SHARED_MARK).touch()
            if in_use:  # Those that hold the kernel's locks now take leases.
                time.sleep(3 * _WATCH_SECONDS)


def _is_marked(path: AnyPath) -> bool:
    return any((folder / SHARED_MARK).is_file() for folder in path.parents[:_LEVELS_TO_OUTPUT_DIR])


def _is_locked(path: Path) -> bool:
    """A shared lock on a file opened for reading, since a reader may have no right to write."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError) as error:
        return isinstance(error, BlockingIOError)
    return False
