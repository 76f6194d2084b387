"""Finds the moment at which a script can be ended without cutting a save short."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.script.names import is_log, is_record
from orchestrator.trainables.script.process import ScriptProcess

_LOOK_FOR_LOGS_SECONDS = 0.5
# The files of one save, and a report and its save, lie at most this share of a report apart.
_QUIET_SHARE, _QUIET_SECONDS = 0.25, (0.05, 10.0)
# A script that can be held before its next report is given at least this long to get there.
_HOLDING_SECONDS = 5.0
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
        self._reports, self.interval = 0, 0.0
        # Those that were open at the last look.
        self.open_files: set[str] = set()
        self._wrote = 0.0
        # By the clock of its files.
        self.first_report = math.inf
        # When the first save since the last report began.
        self._began = math.inf
        # Its files were whole at its last report, and the next write would begin another save.
        self.saves_first = False

    def note_reports(self, count: int) -> None:
        if count > self._reports:
            now = time.monotonic()
            self.interval = (now - self.reported) / (count - self._reports)
            self._reports, self.reported, self._began = count, now, math.inf
            self.first_report = min(self.first_report, time.time())

    def note_save(self) -> None:
        """The script has said that one follows its last report."""
        if not self.follows_report:
            self._began = self._wrote = time.monotonic()

    @property
    def follows_report(self) -> bool:
        return self._began < math.inf

    @property
    def precedes_report(self) -> bool:
        """For a script that is about to report: its save is nearer to this report than the last."""
        waited = time.monotonic() - self._wrote + _QUIET_SECONDS[0]
        return self.follows_report and waited < self._began - self.reported

    def is_far_from_report(self) -> bool:
        return not self.is_writing() and time.monotonic() - self._wrote > max(
            self._quiet, _HOLDING_SECONDS
        )

    @property
    def _quiet(self) -> float:
        least, most = _QUIET_SECONDS
        if self.saves_first and not self.follows_report:
            return least
        return min(max(_QUIET_SHARE * self.interval, least), most)

    def look_for_logs(self) -> set[str] | None:
        """Pass them to `take_for_logs` if no report had come by then."""
        if self._reports or time.monotonic() - self._looked < _LOOK_FOR_LOGS_SECONDS:
            return None
        self._looked = time.monotonic()
        return self._process.files_being_written()

    def take_for_logs(self, paths: set[str]) -> None:
        self._logs = paths

    def is_writing(self) -> bool:
        opened = self._process.files_being_written() - self._logs
        self.open_files = {path for path in opened if not is_log(path)}
        is_open, sizes = bool(self.open_files), self._sizes()
        for path, (size, changed) in sizes.items():
            before = self._seen.get(path)
            # One that has only grown is a log. A save that has is closed, and so is whole.
            if path not in self._logs and (
                not before or (size <= before[0] and changed > before[1])
            ):
                moment = time.monotonic() - max(time.time() - changed, 0)
                self._wrote = max(self._wrote, moment)
                if moment > self.reported and not is_record(path):
                    self._began = min(self._began, moment)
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
        now, least = time.monotonic(), _QUIET_SECONDS[0]
        if further_reports > 2:  # It reports faster than it could fall quiet.
            return now - self._wrote > least or further_reports > 20
        # A quick save may be over before its report has been read.
        if further_reports or self._wrote > self.reported - least:
            return now - max(self._wrote, self.reported) > self._quiet
        return not self._reports or now - self.reported > max(_PATIENCE_SECONDS, self.interval)

    def _sizes(self) -> dict[str, tuple[int, float]]:
        found = {}
        for folder, _, names in os.walk(os.path.realpath(self._files)):
            for name in names:
                with suppress(OSError):
                    stat = os.lstat(path := os.path.join(folder, name))
                    found[path] = stat.st_size, stat.st_mtime
        return found
