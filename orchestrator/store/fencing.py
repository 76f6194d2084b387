"""Stops a process from writing to a folder whose lease it has lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.store.paths import AnyPath

_guards: list[tuple[str, Callable[[], None]]] = []


@contextmanager
def guarded(folder: AnyPath, require: Callable[[], None]) -> Iterator[None]:
    """In this block, `require` is called before each change below `folder`."""
    guard = (f"{folder}/", require)
    _guards.append(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


def before_changing(path: AnyPath) -> None:
    for prefix, require in list(_guards):
        if str(path).startswith(prefix):
            require()
