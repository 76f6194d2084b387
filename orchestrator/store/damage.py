"""Damage that readers find in stored files. Each is named once, and a resume mends it.

Readers go on with what can be saved, so that one bad file blocks nothing else. They hold no lock,
and so leave the mending to the folder's next owner.
"""

import sys
from collections.abc import Callable

from orchestrator.redact import redact_text
from orchestrator.store.paths import AnyPath

_found: dict[str, tuple[str, Callable[[], None]]] = {}
_said: set[str] = set()


def note(path: AnyPath, text: str, mend: Callable[[], None] = lambda: None) -> None:
    """`text` goes on from the path: what is wrong, and what follows from that."""
    text = redact_text(f"{path} {text}")
    _found[str(path)] = text, mend
    if text not in _said:
        _said.add(text)
        print(f"warning: {text}", file=sys.stderr, flush=True)


def _below(folder: AnyPath) -> list[str]:
    return sorted(path for path in list(_found) if path.startswith(f"{folder}/"))


def noted_below(folder: AnyPath) -> list[str]:
    return [_found[path][0] for path in _below(folder)]


def forget_below(folder: AnyPath) -> None:
    """Before it is read afresh, since the user may have restored a file."""
    for path in _below(folder):
        _found.pop(path, None)


def mend_below(folder: AnyPath) -> None:
    """The caller owns the folder, and has just read it."""
    for path in _below(folder):
        _found.pop(path)[1]()


def say_again() -> None:
    _said.clear()
