"""The driver's handle on MLflow.

The writing is done by a child process, so MLflow's import overlaps Ray's start, and a slow or
dead server can hold up neither training nor the driver's exit.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Self

from orchestrator.store.folders import Folder
from orchestrator.tracking.target import QUIET_MLFLOW, Target

_PATIENCE_SECONDS = 90
_INTERRUPTED_SECONDS = 20
# MLflow would otherwise retry for minutes; the service has its own loop.
_FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Tracker:
    def __init__(self, target: Target, notify: Callable[[str], None], live: bool = True) -> None:
        """Without `live`, no driver is at work, so a run that has not ended was interrupted."""
        self._target, self._notify = target, notify
        self.complete = False
        # -P: a file of the user's named like a library must not be imported in its place.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.tracking.service"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            env={**_FEW_RETRIES, **os.environ, **QUIET_MLFLOW},
            # Out of reach of Ctrl-C, since it has the interruption to record.
            process_group=0,
        )
        self._heard = time.monotonic()
        self._relay = threading.Thread(target=self._relay_notices, daemon=True)
        self._relay.start()
        self._send([str(target.output_dir), target.chosen, live])

    def touch(self, folder: Folder, new: bool = False) -> None:
        """Says that the folder has changed. `new` says that this process just created it."""
        self._send({"path": str(folder.path), "new": new})

    def finish(self) -> None:
        """Starts the last sync without waiting for it. Runs that have not ended become KILLED."""
        self._send("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.finish()
        self._heard = began = time.monotonic()
        try:
            while self._relay.is_alive() and time.monotonic() < (
                began + _INTERRUPTED_SECONDS if kind else self._heard + _PATIENCE_SECONDS
            ):
                self._relay.join(0.2)
            with suppress(subprocess.TimeoutExpired):
                self.complete = self._process.wait(1) == 0
        finally:
            self._process.kill()
            self._process.wait()
            with suppress(OSError):
                self._process.stdin.close()  # type: ignore[union-attr]
        if not self.complete:
            self._notify(
                "MLflow is behind, but the run folders have everything. To catch up: "
                f"orchestrator sync output_dir={self._target.output_dir}"
            )

    def _send(self, message: object) -> None:
        with suppress(OSError):
            print(json.dumps(message), file=self._process.stdin)

    def _relay_notices(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as replies:
            for line in replies:
                self._heard = time.monotonic()
                if notice := json.loads(line):
                    self._notify(notice)
