"""Chooses whom to kill and when, does it, and checks how the driver takes it."""

import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import psutil

from scripts.kills.audit import lost_epochs
from scripts.kills.processes import Strays, started_by
from scripts.kills.subject import Subject, is_saving

_TO_THE_DRIVER = ("SIGKILL", "SIGTERM", "SIGINT")
_VICTIMS = {"SIGKILL": 3, "SIGTERM": 1, "SIGINT": 1, "worker": 3, "raylet": 1, "mlflow": 3}
_MOMENTS = {"starting": 3, "training": 3, "saving": 4}
_ENDING = "ending"
_MOST_KILLS_A_ROUND = 14
_GRACE_SECONDS = 30


class Killer:
    def __init__(self, seed: int, kills: int) -> None:
        self._random, self._wanted = random.Random(seed), kills
        self._strays = Strays(_GRACE_SECONDS)
        self._next = self._draw()
        # How long a driver takes to its first epoch.
        self.start_seconds = 8.0
        self.done: Counter[tuple[str, str]] = Counter()
        self.slowest_stop = 0.0

    @property
    def kills_left(self) -> int:
        return self._wanted - self.done.total()

    def play(self, subject: Subject) -> Iterator[str]:
        """Kills and resumes the subject until it has ended. Yields faults."""
        last = self.done.total() + min(self.kills_left, _MOST_KILLS_A_ROUND)
        snapshots = []
        while True:
            yield from self._strays.overdue()
            subject.launch()
            fatal = self._kill_until_fatal(subject, last)
            began = time.monotonic()
            status = subject.wait_for_end()
            if fatal:
                self.slowest_stop = max(self.slowest_stop, time.monotonic() - began)
            yield from _exit_faults(subject, fatal, status)
            snapshots.append(subject.histories())
            if status == 0 or not fatal:
                break
        yield from self._strays.wait_for_all()
        yield from {fault for earlier in snapshots for fault in lost_epochs(earlier)}

    def _draw(self) -> tuple[str, str, float, float]:
        """The seed fixes the order of the kills. Where each lands also depends on the machine."""
        victim, moment = (
            self._random.choices(list(weights), list(weights.values()))[0]
            for weights in (_VICTIMS, _MOMENTS)
        )
        return victim, moment, self._random.random(), self._random.random()

    def _kill_until_fatal(self, subject: Subject, last: int) -> str | None:
        """Returns the kill that ends this driver, if there is one."""
        launched, epochs_at_launch = time.monotonic(), subject.epochs()
        while self.done.total() < last:
            victim, moment, delay, which = self._next
            if self.done.total() == last - 1 or subject.has_ended():
                moment = _ENDING
            elif moment == "starting" and subject.epochs() > epochs_at_launch:
                moment = "training"
            if victim in _TO_THE_DRIVER and moment == "starting":
                at = launched + delay * self.start_seconds
                subject.wait_for(lambda at=at: time.monotonic() > at, pause=0.005)
            if not (process := self._wait_for_moment(subject, victim, moment, delay, which)):
                return None
            with suppress(psutil.NoSuchProcess):
                process.send_signal(getattr(signal, victim, signal.SIGKILL))
                moment = _ENDING if subject.has_ended() else moment
                self.done[victim, moment] += 1
                self._next = self._draw()
                print(f"{self.done.total():4}  {victim:8} {moment:9} {subject.epochs()} epochs")
                if victim not in ("worker", "mlflow"):
                    return victim
                subject.wait_for(lambda dead=process: dead not in subject.driver.children(True))
        return None

    def _wait_for_moment(
        self, subject: Subject, victim: str, moment: str, delay: float, which: float
    ) -> psutil.Process | None:
        def candidates() -> list[psutil.Process]:
            driver = subject.driver
            return [driver] if victim in _TO_THE_DRIVER else started_by(driver, victim)

        if moment == _ENDING:
            subject.wait_for(subject.has_ended, pause=0.01)
        elif moment != "starting":
            epochs = subject.epochs()
            subject.wait_for(lambda: subject.epochs() > epochs or subject.has_ended())
        subject.wait_for(candidates)
        if moment != "starting" or victim not in _TO_THE_DRIVER:
            time.sleep(delay * {"starting": 1.5, "saving": 0.05}.get(moment, 0.3))
        found, runs = candidates(), subject.runs()
        if moment == "saving":
            subject.wait_for(lambda: any(map(is_saving, runs)) or subject.has_ended(), pause=0.0005)
        alive = found and subject.driver.poll() is None
        return found[int(which * len(found))] if alive else None


def _exit_faults(subject: Subject, fatal: str | None, status: int) -> Iterator[str]:
    allowed = {0} if not fatal or subject.has_ended() else set()
    if fatal == "raylet":
        allowed.add(1)
    elif fatal:
        number = getattr(signal, fatal)
        allowed.add(-number if number == signal.SIGKILL else 128 + number)
    output = subject.log.read_text()
    # Python itself answers a signal that comes before the program's first line.
    if fatal in _TO_THE_DRIVER and status < 0 and "orchestrator/" not in output:
        return
    if status not in allowed:
        yield f"exit status {status} after {fatal or 'no fatal kill'}: see {subject.log}"
    elif "Traceback" in output:
        yield f"a traceback after {fatal or 'no fatal kill'}: see {subject.log}"
