"""The process that writes to MLflow for a driver. `tracker.Tracker` is its other end.

Standard input brings JSON lines: the target, then folders that have changed, then "close".
Standard output takes JSON lines: a notice, or null as a sign of progress.
"""

import gc
import json
import os
import sys
import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from orchestrator.places.place import Place, place_of
from orchestrator.redact import redact_text
from orchestrator.store.folders import Folder, FolderOutcome
from orchestrator.store.locks import exclusive
from orchestrator.store.lookup import stored_at
from orchestrator.tracking.target import Target

if TYPE_CHECKING:
    from orchestrator.tracking.mirror import Mirror

# Epochs that arrive within this time share a write.
_BATCH_SECONDS = 1.0
_YOUNG_TRIAL_SECONDS = 8.0
_RETRY_SECONDS = 2.0
_TRIES_AFTER_CLOSE = 3


class Service:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._mirror: Mirror | None = None
        self._guard = threading.Lock()
        self._changed: dict[str, bool] = {}
        self._unsettled: dict[str, bool] = {}
        self._first_seen: dict[Place, float] = {}
        self._closing = threading.Event()
        self._locks, self._locked = ExitStack(), set[Place]()
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)

    def listen(self) -> None:
        for line in sys.stdin:
            if (message := json.loads(line)) == "close":
                self._closing.set()
            else:
                with self._guard:
                    self._changed.setdefault(message["path"], message["new"])
        # The driver is gone. Whoever opens its folder next logs the rest.
        os._exit(1)

    def serve(self, live: bool) -> int:
        failing, tries_left = False, _TRIES_AFTER_CLOSE
        while tries_left:
            closing = self._closing.is_set()
            try:
                self._sync_changed(live and not closing)
            except Exception as error:
                if not failing:
                    reason = (str(error).strip() or repr(error)).splitlines()[0][:300]
                    self._reply(f"MLflow at {self._target.uri} cannot be written: {reason}")
                failing, tries_left = True, tries_left - closing
                time.sleep(_RETRY_SECONDS / (4 if closing else 1))
                continue
            if failing:
                self._reply("MLflow has caught up.")
            if closing:
                self._locks.close()
                return 0
            failing = False
            self._closing.wait(_BATCH_SECONDS)
        return 1

    def _sync_changed(self, live: bool) -> None:
        if self._mirror is None:
            from orchestrator.tracking.mirror import Mirror

            self._mirror = Mirror(self._target, self._reply)
        with self._guard:
            due = list(self._changed if live else self._unsettled | self._changed)
        for path in due:
            folder = stored_at(place_of(path))
            ended = (folder.path / FolderOutcome.FILE).is_file()
            if live and not ended and self._can_wait(folder):
                continue
            with self._guard:
                new = self._changed.pop(path, False)
            try:
                self._lock(folder.owner.path)
                self._mirror.sync(folder, live, new)
            except Exception:
                with self._guard:
                    self._changed[path] = False
                raise
            if ended:
                self._unsettled.pop(path, None)
            else:
                self._unsettled[path] = False
            self._reply(None)

    def _can_wait(self, folder: Folder) -> bool:
        """A trial that ends within seconds is logged in one go, which costs half as much."""
        if folder.owner.path == folder.path:
            return False
        now = time.monotonic()
        return now - self._first_seen.setdefault(folder.path, now) < _YOUNG_TRIAL_SECONDS

    def _lock(self, owner: Place) -> None:
        """Two writers for one run would log it twice."""
        if owner not in self._locked:
            self._locks.close()
            refusal = f"another process is logging {owner.name}"
            self._locks.enter_context(exclusive(owner / "mlflow.lock", refusal, wait_seconds=10))
            self._locked = {owner}

    def _reply(self, notice: str | None) -> None:
        print(json.dumps(notice and redact_text(notice)), file=self._replies)


def main() -> None:
    gc.set_threshold(100_000)  # MLflow's import makes objects that need no rescanning.
    output_dir, chosen, live = json.loads(sys.stdin.readline())
    service = Service(Target(place_of(output_dir), chosen))
    threading.Thread(target=service.listen, daemon=True).start()
    os._exit(service.serve(live))


if __name__ == "__main__":
    main()
