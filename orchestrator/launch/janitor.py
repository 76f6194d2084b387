"""A process that ends a private Ray's processes and removes its folder once the driver is gone.

`ray.shutdown` returns while workers are still alive, and after a SIGKILL of the driver Ray's
agents linger for a minute. This file runs as a script, and hears of both as the end of its input.
Ray's processes start in its process group, so it knows them however early the driver dies.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

# Ray cannot go on without these, and would wait for them for ever.
_VITAL = ("raylet", "gcs_server")
_LONGEST_WAIT_SECONDS = 5


class Janitor:
    def __init__(self, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, process_group=0
        )
        self._vital: dict[str, subprocess.Popen[bytes]] = {}
        self._over = threading.Event()

    def start_process(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Takes the place of `Popen` for Ray."""
        process = subprocess.Popen(command, process_group=self._process.pid, **options)
        if (name := os.path.basename(command[0])) in _VITAL:
            self._vital[name] = process
        return process

    def watch(self, on_death: Callable[[str], None]) -> None:
        """`on_death` is called from another thread, with what to tell the user."""

        def keep_watch() -> None:
            while not self._over.wait(0.2):
                for name, process in list(self._vital.items()):
                    if (status := process.poll()) is not None:
                        how = f"by signal {-status}" if status < 0 else f"with status {status}"
                        on_death(f"Ray cannot go on: its {name} was ended {how}.")
                        return

        threading.Thread(target=keep_watch, name="janitor", daemon=True).start()

    def clean_up(self) -> None:
        self._over.set()
        self._process.communicate()


def _others_in_group() -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
            if pid != os.getpid() and os.getpgid(pid) == os.getpid():
                process = psutil.Process(pid)
                members += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return members


def _main(folder: str) -> None:
    # Slurm and systemd signal every process of a job at once.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while (members := _others_in_group()) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
