"""Finds the moment at which a script can be ended without cutting a save short."""

import os
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.trainables.script.process import ScriptProcess

_LOOK_FOR_LOGS_SECONDS = 0.5
# The files of one save, and a report and its save, lie at most this share of a report apart.
_QUIET_SHARE, _QUIET_SECONDS = 0.25, (0.05, 10.0)
# How long a save may at least take to begin.
_PATIENCE_SECONDS = 10.0


class SaveWatch:
    """A save is a file that is open for writing, or a file in `{dir}` that is new or rewritten."""

    def __init__(self, process: ScriptProcess, files: Path) -> None:
        self._process, self._files = process, files
        # Held open since before the first report, as TensorBoard's are.
        self._logs: set[str] = set()
        self._seen = self._sizes()
        self.reported = self._looked = time.monotonic()
        self._reports, self._interval = 0, 0.0
        self._wrote = 0.0

    def note_reports(self, count: int) -> None:
        if count > self._reports:
            now = time.monotonic()
            self._interval = (now - self.reported) / (count - self._reports)
            self._reports, self.reported = count, now

    def look_for_logs(self) -> set[str] | None:
        """Pass them to `take_for_logs` if no report had come by then."""
        if self._reports or time.monotonic() - self._looked < _LOOK_FOR_LOGS_SECONDS:
            return None
        self._looked = time.monotonic()
        return self._process.files_being_written()

    def take_for_logs(self, paths: set[str]) -> None:
        self._logs = paths

    def is_writing(self) -> bool:
        is_open, sizes = bool(self._process.files_being_written() - self._logs), self._sizes()
        for path, (size, changed) in sizes.items():
            before = self._seen.get(path)
            # One that has only grown is a log. A save that has is closed, and so is whole.
            if path not in self._logs and (
                not before or (size <= before[0] and changed > before[1])
            ):
                self._wrote = max(self._wrote, time.monotonic() - max(time.time() - changed, 0))
        self._seen = sizes
        if is_open:
            self._wrote = time.monotonic()
        return is_open

    @property
    def has_saved(self) -> bool:
        return self._wrote > 0

    def is_safe(self, further_reports: int) -> bool:
        """Once the save that follows the last report is over, or it seems that none will."""
        if self.is_writing():
            return False
        now, (least, most) = time.monotonic(), _QUIET_SECONDS
        quiet = min(max(_QUIET_SHARE * self._interval, least), most)
        if further_reports > 2:  # It reports faster than it could fall quiet.
            return now - self._wrote > least or further_reports > 20
        # A quick save may be over before its report has been read.
        if further_reports or self._wrote > self.reported - least:
            return now - max(self._wrote, self.reported) > quiet
        return not self._reports or now - self.reported > max(_PATIENCE_SECONDS, self._interval)

    def _sizes(self) -> dict[str, tuple[int, float]]:
        found = {}
        for folder, _, names in os.walk(os.path.realpath(self._files)):
            for name in names:
                with suppress(OSError):
                    stat = os.lstat(path := os.path.join(folder, name))
                    found[path] = stat.st_size, stat.st_mtime
        return found
