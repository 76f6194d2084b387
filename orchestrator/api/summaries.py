"""A run or a sweep as JSON, from which every table is made.

Reading thousands of trials takes seconds, so a sweep's summary is kept in the user's cache for as
long as none of its files changes.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from orchestrator.api.results import result_of
from orchestrator.locations import cache_dir
from orchestrator.store.files import read_if_present, replace_file, stamp_of
from orchestrator.store.lookup import Stored
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trees import Tree

# Raise it when a summary's content changes.
_FORMAT_VERSION = 3
_FEWEST_TRIALS_KEPT = 20
# A folder's own time shows whatever appears in it or goes. These can also change in place.
_TRIAL_FILES = ("", "/run.json", "/metrics.jsonl", "/outcome.json", "/mlflow.json", "/checkpoints")


def summary_of(folder: Stored) -> Tree:
    if not isinstance(folder, SweepFolder):
        return result_of(folder).to_json()
    # The stamp comes first, so that a change during the reading makes the copy stale.
    stamp, file = stamp_of(folder.path, _sources), _cache_file(folder)
    if stamp:
        with suppress(OSError, ValueError):  # A copy that cannot be read is made again.
            kept_stamp, _, kept = (read_if_present(file) or b"").partition(b"\n")
            if kept_stamp == stamp:
                return dict(json.loads(kept))
    summary = result_of(folder).to_json()
    if stamp and summary["status"] != "running" and not summary["damage"]:
        with suppress(OSError):  # A cache that is full or read-only costs only time.
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, stamp + b"\n" + json.dumps(summary).encode())
    return summary


def forget_summary(folder: Stored) -> None:
    _cache_file(folder).unlink(missing_ok=True)


def _cache_file(folder: Stored) -> Path:
    name = hashlib.sha256(os.fsencode(str(folder.path))).hexdigest()
    return cache_dir() / f"summaries-{_FORMAT_VERSION}" / name


def _sources(sweep: Path) -> list[str]:
    """The files that the summary is made from. None if the sweep is small, or running."""
    trials = sorted(os.listdir(sweep / "trials")) if (sweep / "trials").is_dir() else []
    if len(trials) < _FEWEST_TRIALS_KEPT or SweepFolder(sweep).is_owned():
        return []
    of_trials = (f"trials/{trial}{file}" for trial in trials for file in _TRIAL_FILES)
    return [*sorted(os.listdir(sweep)), *of_trials]
