"""Which files of a store must stay, since another of its runs names them."""

import time
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.errors import BadInput
from orchestrator.store.lookup import Store, Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.sweeps import SweepRecord
from orchestrator.trees import flatten

_PAUSE_PER_LISTING = 20


class Needs:
    """The paths in a store that its runs' configs name, such as a model to start from."""

    def __init__(self, store: Store) -> None:
        self._store, self._read, self._next_look = store, set[str](), 0.0
        self._named: set[tuple[str, str, bool]] = set()
        self._look()

    def refresh(self) -> None:
        """Takes in the runs that are new, but spends at most a twentieth of the time on that."""
        if time.monotonic() > self._next_look:
            self._look()

    def _look(self) -> None:
        began = time.monotonic()
        new = [folder for folder in self._store.top_level() if folder.id not in self._read]
        self._next_look = began + _PAUSE_PER_LISTING * (time.monotonic() - began)
        for folder in new:
            self._read.add(folder.id)
            with suppress(BadInput):  # A damaged record names nothing that can be known.
                for key, text in _texts(folder):
                    if (
                        "/runs/" in text
                        or "/sweeps/" in text
                        or text.startswith(("runs/", "sweeps/"))
                    ):
                        # What is reloaded is copied, so the run can do without the original.
                        self._named.add((folder.id, f"{text}/", key == "reload"))

    def who_needs(self, path: AnyPath, owner: str, copies_count: bool) -> list[str]:
        """By the end of the path, from the owner's id on, since a store can move."""
        end = str(path)[str(path).rindex(owner) :]
        return sorted(
            {
                run
                for run, text, copied in self._named
                if run != owner and (copies_count or not copied) and _overlap(text, end, owner)
            }
        )


def _overlap(text: str, end: str, owner: str) -> bool:
    """Whether one lies in the other."""
    _, found, rest = text.partition(f"/{owner}/")
    named = f"{owner}/{rest}"
    return bool(found) and (named.startswith(f"{end}/") or f"{end}/".startswith(named))


def _texts(folder: Stored) -> Iterator[tuple[str, str]]:
    record = folder.record()
    values = list(flatten(record.config).items())
    if isinstance(record, SweepRecord):
        values += [(dimension["key"], dimension.get("choices")) for dimension in record.space]
    for key, value in values:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and key != "output_dir" and not key.startswith("sweep."):
                yield key, item
