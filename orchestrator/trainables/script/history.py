"""Keeps a run's history equal to the reports of its command."""

import math
import time

from orchestrator.run.recorder import Epoch, Metrics, Recorder
from orchestrator.trainables.script.config import REPORTED_STEP
from orchestrator.trainables.script.reports import Reports
from orchestrator.trainables.script.transcript import Transcript


class History:
    """For one start of a script, whose reports replace those that it trains again."""

    def __init__(self, run: Recorder, reports: Reports, transcript: Transcript) -> None:
        self._run, self.reports, self._transcript = run, reports, transcript
        # How many epochs come before its first report. That report decides.
        self._base: int | None = reports.heard.get("base", {}).get("epochs")
        self._since = time.monotonic()

    @property
    def recorded(self) -> int:
        return 0 if self._base is None else self._run.epoch - self._base

    @property
    def unrecorded(self) -> int:
        """Of the reports that are complete."""
        return self.reports.grouping.ready - self.recorded

    def next_report(self) -> Metrics:
        if self._base is None:
            self._base = self._epochs_kept(self.reports.grouping.reports[0])
            self._run.forget_from(self._base)
            self._transcript.note("base", epochs=self._base)
        self.revise()
        since, self._since = self._since, time.monotonic()
        return {
            "epoch_seconds": self._since - since,
            **self.reports.grouping.reports[self.recorded],
        }

    def record_all(self) -> None:
        while self.unrecorded > 0:
            self._run.save_epoch(Epoch(self.next_report()))
        self.revise()

    def revise(self) -> None:
        """Takes in the values that came after their report was recorded."""
        grouping, base = self.reports.grouping, self._base or 0
        revised = {base + n + 1: grouping.reports[n] for n in grouping.revised if n < self.recorded}
        grouping.revised.clear()
        if revised:
            self._run.revise(revised)

    def _epochs_kept(self, first: Metrics) -> int:
        history = self._run.history
        if REPORTED_STEP not in first and self.reports.heard["start"]["resumed"]:
            return len(history)
        step = first.get(REPORTED_STEP, -math.inf)
        again = (n for n, line in enumerate(history) if (line.get(REPORTED_STEP) or 0) >= step)
        return next(again, len(history))
