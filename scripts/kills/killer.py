"""Chooses whom to kill and when, does it, and checks how the driver takes it."""

import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from scripts.kills.audit import lost_epochs
from scripts.kills.processes import Strays, started_by
from scripts.kills.subject import Subject, is_saving

_TO_THE_DRIVER = ("SIGKILL", "SIGTERM", "SIGINT")
_VICTIMS = {"SIGKILL": 3, "SIGTERM": 1, "SIGINT": 1, "worker": 3, "raylet": 1, "mlflow": 3}
_MOMENTS = {"starting": 4, "training": 2, "saving": 3}
_ENDING = "ending"
_MOST_KILLS_A_ROUND = 14
_GRACE_SECONDS = 30


class _Kill(NamedTuple):
    victim: str
    moment: str
    # Both from 0 to 1: how long to wait, and which of several workers to take.
    delay: float
    which: float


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

    def play(self, subject: Subject, total_epochs: int) -> Iterator[str]:
        """Kills and resumes the subject until it has ended. Yields faults."""
        last = self.done.total() + min(self.kills_left, _MOST_KILLS_A_ROUND)
        snapshots = []
        while True:
            yield from self._strays.overdue()
            subject.launch()
            fatal = self._kill_until_fatal(subject, last, total_epochs)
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

    def _draw(self) -> _Kill:
        """The seed fixes the order of the kills. Where each lands also depends on the machine."""
        victim, moment = (
            self._random.choices(list(weights), list(weights.values()))[0]
            for weights in (_VICTIMS, _MOMENTS)
        )
        return _Kill(victim, moment, self._random.random(), self._random.random())

    def _kill_until_fatal(self, subject: Subject, last: int, total_epochs: int) -> str | None:
        """Returns the kill that ends this driver, if there is one."""
        launched, epochs_at_launch = time.monotonic(), subject.epochs()
        while (left := last - self.done.total()) > 0:
            kill, epochs = self._next, subject.epochs()
            if left == 1 or subject.has_ended():
                kill = kill._replace(moment=_ENDING)
                subject.wait_for(subject.has_ended, pause=0.01)
            elif kill.moment != "starting" or epochs > epochs_at_launch:
                kill = kill._replace(moment="saving" if kill.moment == "saving" else "training")
                # The round's kills are spread over what is left of its training.
                share = int(kill.delay * 1.5 * (total_epochs - epochs) / left)
                subject.wait_for_epochs(min(epochs + share + 1, total_epochs))
            elif kill.victim in _TO_THE_DRIVER:
                at = launched + kill.delay * self.start_seconds
                subject.wait_for(lambda at=at: time.monotonic() > at, pause=0.005)
            if process := _take_aim(subject, kill):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(getattr(signal, kill.victim, signal.SIGKILL))
                    self._count(subject, kill)
                    if kill.victim not in ("worker", "mlflow"):
                        return kill.victim
                    subject.wait_for(lambda dead=process: dead not in subject.driver.children(True))
            elif subject.driver.poll() is not None:
                break
        return None

    def _count(self, subject: Subject, kill: _Kill) -> None:
        moment = _ENDING if subject.has_ended() else kill.moment
        self.done[kill.victim, moment] += 1
        self._next = self._draw()
        print(f"{self.done.total():4}  {kill.victim:8} {moment:9} {subject.epochs()} epochs")


def _take_aim(subject: Subject, kill: _Kill) -> psutil.Process | None:
    """Waits for the victim to exist, and then for the very instant."""

    def candidates() -> list[psutil.Process]:
        driver = subject.driver
        return [driver] if kill.victim in _TO_THE_DRIVER else started_by(driver, kill.victim)

    subject.wait_for(candidates)
    is_new = kill.moment == "starting" and kill.victim not in _TO_THE_DRIVER
    time.sleep(kill.delay * (1.5 if is_new else 0.05))
    found, runs = candidates(), [run for run in subject.runs() if not run.outcome()]
    if kill.moment == "saving":
        subject.wait_for(lambda: any(map(is_saving, runs)) or subject.has_ended(), pause=0.0005)
    alive = found and subject.driver.poll() is None
    return found[int(kill.which * len(found))] if alive else None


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
