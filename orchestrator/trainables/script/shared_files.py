"""Notices a model that the trials of a sweep write to one place, outside their own folders.

A Python script says which files it writes. Of others, only the times of their changes tell.
"""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass

from orchestrator.errors import Interrupted
from orchestrator.script.names import may_be_model, says_model
from orchestrator.store.files import files_below, read_if_present, replace_file
from orchestrator.store.runs import RunFolder
from orchestrator.store.sweeps import SweepFolder

# In the sweep's folder: a file for each trial that has ended with such models.
_FOLDER = "shared-files"
_MOST_ENTRIES = 2000


@dataclass(frozen=True)
class Sighting:
    """The models that changed while a trial ran."""

    began: float
    ended: float
    # When each was last changed.
    changed: dict[str, float]
    # Those that it surely wrote, with the number of its reports by then.
    own: dict[str, int]
    # It has finished without a use for {dir}, so one of them should be its model.
    needs_one: bool


def refusal(path: str) -> Interrupted:
    return Interrupted(
        f"Two trials use {path} for their models, so one would overwrite or load the other's. Have "
        "the script save in {dir}. If that file does not matter, resume with "
        "trial.shared_files=true."
    )


def taken(folder: RunFolder) -> dict[str, str]:
    """Other trials' models, and what is barred. One from before any report may be a download."""
    found = {}
    for other in _sightings(folder).values():
        for path, reports in other.own.items():
            if _changed(path) == other.changed[path]:
                found[path] = "all" if reports else "writing"
    return found


def changed_models(
    folder: RunFolder, directory: str, since: float, written: Mapping[str, int]
) -> dict[str, float]:
    store, found = f"{folder.output_dir}{os.sep}", {}
    stored = (f"{store}sweeps", f"{store}runs") if f"{directory}/".startswith(store) else (store,)
    for path in {*_nearest(directory, stored), *written}:
        own = path.removeprefix(directory)
        is_kept = path.startswith(stored) or f"{os.sep}." in own or "cache" in own.lower()
        if not is_kept and (changed := _changed(path)) >= since:
            found[path] = changed
    return found


def without_inputs(
    changed: Mapping[str, float], written: Mapping[str, int], first_report: float
) -> dict[str, float]:
    """For a trial with several reports. What it last wrote before them all is its data."""
    return {
        path: moment
        for path, moment in changed.items()
        if says_model(path) or written.get(path) or moment > first_report
    }


def require_unshared(folder: RunFolder, seen: Sighting) -> None:
    """Each trial stores its own before it reads the others, so of two one notices the other."""
    if not seen.changed:
        return
    path = folder.owner.path / _FOLDER / f"{folder.id}.json"
    path.parent.mkdir(exist_ok=True)
    replace_file(path, json.dumps(asdict(seen)).encode())
    everyone = _sightings(folder) | {folder.id: seen}
    for name in seen.changed:
        near = {trial: each for trial, each in everyone.items() if name in each.changed}
        if _has_two_writers(name, near, SweepFolder(folder.owner.path)):
            raise refusal(name)


def _has_two_writers(name: str, near: dict[str, Sighting], sweep: SweepFolder) -> bool:
    writers = sum(name in each.own for each in near.values())
    in_need = [each for each in near.values() if each.needs_one]
    too_few = len({path for each in in_need for path in each.changed}) < len(in_need)
    if writers > 1 or (too_few and not writers):
        return True
    # Its one writer must have run from its first change to its last.
    moments = [each.changed[name] for each in near.values()]
    first, last = min(moments), max(moments)
    if first == last or any(each.began <= first and last <= each.ended for each in near.values()):
        return False
    others = (trial for trial in sweep.trials() if trial.id not in near)
    return not any(trial.outcome() is None and trial.record().created <= first for trial in others)


def _sightings(folder: RunFolder) -> dict[str, Sighting]:
    """Those of the other trials."""
    found = {}
    for name, path in files_below(folder.owner.path / _FOLDER).items():
        with suppress(ValueError, TypeError):
            found[name.removesuffix(".json")] = Sighting(**json.loads(read_if_present(path) or b""))
    found.pop(folder.id, None)
    return found


def _changed(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return -1


def _nearest(directory: str, stored: tuple[str, ...]) -> Iterator[str]:
    """Of each folder only some entries, so that a dataset hides nothing."""
    folders, left = deque([directory]), _MOST_ENTRIES
    while folders and left > 0:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for _, entry in zip(range(_MOST_ENTRIES // 8), entries, strict=False):
                left -= 1
                if entry.name.startswith((".", "__")) or f"{entry.path}/".startswith(stored):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif may_be_model(entry.path):
                    yield entry.path
