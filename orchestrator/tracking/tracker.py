"""The driver's handle on MLflow.

The writing is done by a child process, so MLflow's import overlaps other work, and a slow or
dead server can hold up neither training nor the driver's exit.
"""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self

from orchestrator.redact import MASK, redact_text
from orchestrator.store.folders import Folder
from orchestrator.tracking.service import SHUTDOWN_SECONDS
from orchestrator.tracking.target import QUIET_MLFLOW, Target

# The child gives up sooner by itself, unless it is frozen.
_SILENCE_SECONDS = 90
_MOST_RESTARTS = 20
# MLflow would otherwise retry for minutes; the service has its own loop.
_FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
_started_early: list[subprocess.Popen[str]] = []


@contextmanager
def writer_started_early() -> Iterator[None]:
    """The block's first tracker finds MLflow imported, while this process imported PyTorch."""
    _started_early.append(_start_writer())
    try:
        yield
    finally:
        while _started_early:  # The request was refused, or there was nothing to do.
            with _started_early.pop() as unused:
                unused.kill()


def _start_writer() -> subprocess.Popen[str]:
    # -P: a file of the user's named like a library must not be imported in its place.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "orchestrator.tracking.service"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env={**_FEW_RETRIES, **os.environ, **QUIET_MLFLOW},
        # Out of reach of Ctrl-C, since it has the interruption to record.
        process_group=0,
    )


class Tracker:
    def __init__(self, target: Target, notify: Callable[[str], None], live: bool = True) -> None:
        """Without `live`, no driver is at work, so a run that has not ended was interrupted."""
        self._target, self._notify, self._live = target, notify, live
        self.complete = False
        # What a new child must be told, if this one is killed: the folders, and which are idle.
        self._touched: dict[str, bool] = {}
        self._closed = self._hung_up = self._given_up = False
        self._mutex, self._ended = threading.RLock(), threading.Event()
        self._heard = time.monotonic()
        self._start_child()
        threading.Thread(target=self._supervise, daemon=True).start()

    def touch(self, folder: Folder, new: bool = False, idle: bool | None = None) -> None:
        """Says that the folder has changed. `new` says that this process just created it.

        A trial is `idle` while it waits for its turn, and stays so until a call says otherwise.
        """
        path = str(folder.path)
        with self._mutex:
            self._touched[path] = self._touched.get(path, False) if idle is None else idle
            self._send({"path": path, "new": new, "idle": self._touched[path]})

    def finish(self) -> None:
        """Starts the last sync without waiting for it. Runs that have not ended become KILLED."""
        with self._mutex:
            self._closed = True
            self._send("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            self.finish()
            self._heard = time.monotonic()
            while not kind and not self._ended.wait(1):
                if time.monotonic() - self._heard > _SILENCE_SECONDS:
                    break
        finally:
            self._end_child()
            if not self.complete:
                self._notify(
                    "MLflow is behind, but the run folders have everything. To catch up: "
                    + sync_command(self._target)
                )

    def _start_child(self) -> None:
        self._process = _started_early.pop() if _started_early else _start_writer()
        assert self._process.stdin and self._process.stdout
        self._input, self._replies = self._process.stdin, self._process.stdout
        self._send([str(self._target.output_dir), self._target.chosen, self._live])
        for path, idle in self._touched.items():
            self._send({"path": path, "new": False, "idle": idle})
        if self._closed:
            self._send("close")
        if self._hung_up:
            self._close_input()

    def _end_child(self) -> None:
        try:
            with self._mutex:
                self._hung_up = True
                self._close_input()
            self._ended.wait(SHUTDOWN_SECONDS + 2)
        finally:
            with self._mutex:
                self._given_up = True
                self._process.kill()
            self.complete = self._process.wait() == 0

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # The child has died, and `_supervise` sees to that.
            # One write, so that a signal cannot come between a message and the end of its line.
            self._input.write(json.dumps(message) + "\n")

    def _close_input(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def _supervise(self) -> None:
        try:
            for restarts_left in range(_MOST_RESTARTS, -1, -1):
                self._relay_notices()
                was_killed = self._process.wait() < 0
                with self._mutex:
                    if not was_killed or self._given_up or not restarts_left:
                        return
                    self._close_input()
                    self._start_child()
        finally:
            self._ended.set()

    def _relay_notices(self) -> None:
        with self._replies as replies:
            for line in replies:
                self._heard = time.monotonic()
                if notice := json.loads(line):
                    self._notify(notice)


def sync_command(target: Target) -> str:
    uri = target.chosen and redact_text(target.chosen)
    words = [f"output_dir={target.output_dir}", *([f"tracking.uri={uri}"] if uri else [])]
    masked = f" (with the credentials in place of {MASK})" if uri and MASK in uri else ""
    return f"orchestrator sync {shlex.join(words)}{masked}"
