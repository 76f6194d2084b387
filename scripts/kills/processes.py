"""Finds the processes that a driver started, and those that outlive it."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MARKS = {
    "worker": "ray::JobWorker",
    "raylet": "raylet/raylet",
    "gcs": "gcs/gcs_server",
    "agent": "ray::RuntimeEnvAgent",
    "mlflow": "orchestrator.tracking.service",
}


def started_by(driver: psutil.Process, kind: str) -> list[psutil.Process]:
    found = []
    with suppress(psutil.Error):
        for process in driver.children(recursive=True):
            with suppress(psutil.Error):
                if any(_MARKS[kind] in word for word in process.cmdline()[:4]):
                    found.append(process)
    return found


def adopt_orphans() -> None:
    """Makes whatever a dead driver leaves a child of this process, so that none goes unseen."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1):
        raise OSError("This takes Linux 3.4 or later.")


class Strays:
    """This process's descendants, looked at while no driver runs."""

    def __init__(self, grace_seconds: float) -> None:
        self._grace, self._since = grace_seconds, dict[psutil.Process, float]()

    def overdue(self) -> Iterator[str]:
        """Names and kills those that have outlived their driver for too long."""
        alive, now = {}, time.monotonic()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, ChildProcessError):
                if process.status() == psutil.STATUS_ZOMBIE:
                    os.waitpid(process.pid, os.WNOHANG)
                elif now - self._since.get(process, now) > self._grace:
                    yield f"a process was left: {' '.join(process.cmdline())[:200]}"
                    process.kill()
                else:
                    alive[process] = self._since.get(process, now)
        self._since = alive

    def wait_for_all(self) -> Iterator[str]:
        yield from self.overdue()
        while self._since:
            time.sleep(0.1)
            yield from self.overdue()
