"""What a run takes of its cards."""

import math
import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.errors import OrchestratorError
from orchestrator.nvml import use_of, visible_cards
from orchestrator.run.events import Job
from orchestrator.store.gpu_use import GpuSample, GpuUse

_SAMPLE_SECONDS, _POINT_SECONDS = 1.0, 10.0
# After each so many points they come half as often, so that a long run's file stays small.
_POINTS_AT_A_PACE = 200


class CardMeter:
    """Keeps a run's `GpuUse` up to date until it is closed, if NVML knows its cards."""

    def __init__(self, job: Job, gpus: float, lanes: Callable[[], int] = lambda: 1) -> None:
        """`gpus` and `lanes` are the cards and the trials of this process and its descendants."""
        self._job, self._run, self._gpus, self._lanes = job, job.runs[0].folder, gpus, lanes
        self._peak = self._estimate = 0
        self._least_unattributed = math.inf
        self._cards = [card for card in job.cards or visible_cards(math.ceil(gpus)) if use_of(card)]
        self._samples: list[GpuSample] = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="card-meter", daemon=True)
        if self._cards:
            self._thread.start()

    def close(self) -> None:
        self._over.set()
        if self._cards:
            self._thread.join()

    def _watch(self) -> None:
        due = time.monotonic() + _POINT_SECONDS
        self._sample()
        while not self._over.wait(_SAMPLE_SECONDS):
            self._sample()
            if time.monotonic() >= due:
                slowing = 2 ** (self._save() // _POINTS_AT_A_PACE)
                due = time.monotonic() + _POINT_SECONDS * slowing
        self._sample()
        self._save()

    def _sample(self) -> None:
        if uses := list(filter(None, map(use_of, self._cards))):
            held = sum(use.held_below(os.getpid()) for use in uses) // max(self._lanes(), 1)
            self._peak = max(self._peak, held)
            busy = statistics.fmean(use.busy or 0 for use in uses)
            used = sum(use.used for use in uses)
            self._samples.append(GpuSample(time=time.time(), busy=busy, used=used))
            self._note_growth(used, sum(use.unattributed for use in uses))

    def _note_growth(self, used: int, unattributed: int) -> None:
        """Its part of the whole, for a container, whose ids NVML lacks, and for several workers."""
        self._least_unattributed = min(self._least_unattributed, unattributed)
        if unattributed > self._least_unattributed or not self._gpus:
            processes = self._job.clock.company if self._job.clock else 1 / min(self._gpus or 1, 1)
            part = (used - self._job.others) / (processes * max(self._lanes(), 1))
            self._estimate = max(self._estimate, int(part))

    def _save(self) -> int:
        """Adds one point for the samples since the last. Returns how many there are."""
        samples, self._samples, points = self._samples, [], []
        with suppress(OSError, OrchestratorError):  # The run meets it too, and says so.
            earlier = GpuUse.read_if_present(self._run.path) or GpuUse()
            points = list(earlier.points)
            if samples:
                busy, used = statistics.fmean(s.busy for s in samples), max(s.used for s in samples)
                points.append(GpuSample(time=samples[-1].time, busy=busy, used=used))
            peak = max(earlier.peak, self._peak or self._estimate)
            GpuUse(peak=peak, points=points).write(self._run.path)
        return len(points)
