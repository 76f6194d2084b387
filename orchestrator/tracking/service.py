"""The process that writes to MLflow for a driver. `tracker.Tracker` is its other end.

Standard input brings JSON lines: the target, then folders that have changed, then "close". Its
end says that the driver was interrupted, or is dead.
Standard output takes JSON lines: a notice, or null as a sign of progress.
"""

import importlib
import json
import logging
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import groupby, islice
from typing import TYPE_CHECKING, NoReturn

from orchestrator.errors import Locked
from orchestrator.launch.interpreter import collect_seldom
from orchestrator.redact import redact_text
from orchestrator.store.folders import Folder, FolderOutcome
from orchestrator.store.locks import exclusive
from orchestrator.store.lookup import stored_at
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.store.sweeps import SweepFolder
from orchestrator.tracking.failures import concerns_one_folder, reason_for
from orchestrator.tracking.target import Target

if TYPE_CHECKING:
    from orchestrator.tracking.mirror import Due, Mirror

# Epochs that arrive within this time share a write.
_BATCH_SECONDS = 1.0
# So many share a transaction, during which no other command can write.
_BATCH_FOLDERS = 128
_YOUNG_TRIAL_SECONDS = 8.0
_RETRY_SECONDS = 2.0
_TRIES_AFTER_CLOSE = 3
_MOST_FOLDERS_NAMED = 5
_STALL_SECONDS = 30
# After a signal, or the driver's death. Slurm and Kubernetes allow 30 s.
_SHUTDOWN_STALL_SECONDS = 5
SHUTDOWN_SECONDS = 20
_WORK_SECONDS = 0.1


class Service:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._mirror: Mirror | None = None
        self._mutex = threading.Lock()
        # Whether each is new to MLflow.
        self._changed: dict[str, bool] = {}
        # These get a last look at the close.
        self._unfinished: set[str] = set()
        self._faulty: set[str] = set()
        # The trials that wait for their turn.
        self._idle: set[str] = set()
        self._first_seen: dict[AnyPath, float] = {}
        self._closing, self._input_ended = threading.Event(), threading.Event()
        self._locks = ExitStack()
        self._locked: AnyPath | None = None
        self._replies = os.dup(1)
        os.dup2(2, 1)

    def listen(self) -> None:
        try:
            for line in sys.stdin:
                if (message := json.loads(line)) == "close":
                    self._closing.set()
                else:
                    (self._idle.add if message["idle"] else self._idle.discard)(message["path"])
                    self._enqueue(message["path"], message["new"])
        finally:
            self._input_ended.set()
            self._closing.set()

    def watchdog(self) -> None:
        """Use of the CPU tells a long import or upload from a store that does not answer."""
        self._closing.wait()
        worked = time.process_time()
        active = now = time.monotonic()
        stall_limit, deadline = _STALL_SECONDS, math.inf
        while now - active <= stall_limit and now <= deadline:
            time.sleep(0.25)
            now = time.monotonic()
            if time.process_time() - worked > _WORK_SECONDS:
                worked, active = time.process_time(), now
                self._reply(None)
            if self._input_ended.is_set():
                stall_limit = _SHUTDOWN_STALL_SECONDS
                deadline = min(deadline, now + SHUTDOWN_SECONDS)
        self._reply(f"MLflow at {self._target.uri} did not answer in time.")
        self._exit(1)

    def serve(self, live: bool) -> NoReturn:
        """MLflow's own retries cover only HTTP, tell the user nothing, and end within minutes."""
        failing, tries_left = False, _TRIES_AFTER_CLOSE
        while tries_left:
            closing = self._closing.is_set()
            try:
                self._sync_changed(live and not closing, closing)
            except Exception as error:
                if not failing:
                    self._reply(
                        f"MLflow at {self._target.uri} cannot be written: {reason_for(error)}"
                    )
                failing, tries_left = True, tries_left - closing
                self._closing.wait(_RETRY_SECONDS)
                time.sleep(_RETRY_SECONDS / 4 * closing)
                continue
            if failing:
                self._reply("MLflow has caught up.")
            failing = False
            if closing and not self._changed:
                if not self._faulty:
                    self._exit(0)
                tries_left -= 1
            self._closing.wait(_BATCH_SECONDS)
        self._exit(1)

    def _enqueue(self, path: str, new: bool = False) -> None:
        with self._mutex:
            self._changed.setdefault(path, new)

    def _sync_changed(self, live: bool, closing: bool) -> None:
        if self._mirror is None:
            from orchestrator.tracking.mirror import Mirror

            self._mirror = Mirror(self._target, self._reply, lambda f: self._enqueue(str(f.path)))
        if closing:
            for path in sorted(self._unfinished | self._faulty):
                self._enqueue(path)
            self._unfinished.clear()
        with self._mutex:
            paths = iter(list(self._changed))
        while self._sync_batch(self._mirror, self._take(paths, live), live):
            pass
        if live:
            self._mirror.log_live_ranks()

    def _take(self, paths: Iterator[str], live: bool) -> Iterator["Due"]:
        """Those whose turn it is. A change from now on brings them back."""
        from orchestrator.tracking.mirror import Due

        for path in paths:
            folder = stored_at(parse_path(path))
            ended = (folder.path / FolderOutcome.FILE).is_file()
            if live and not ended and self._can_wait(folder):
                continue
            with self._mutex:
                # A sweep at rest logs its trials' ranks, so they must be there first.
                trials = (p for p in self._changed if p.startswith(f"{path}/trials/"))
                is_at_rest = isinstance(folder, SweepFolder) and (ended or not live)
                if is_at_rest and any(p not in self._faulty for p in trials):
                    continue
                new = self._changed.pop(path, False)
            (self._unfinished.add if live and not ended else self._unfinished.discard)(path)
            yield Due(folder, new, path in self._idle)

    def _sync_batch(self, mirror: "Mirror", waiting: Iterator["Due"], live: bool) -> bool:
        """Returns whether any was due. After a failure, all that it took are waiting again."""
        batch: deque[Due] = deque()
        try:
            batch.extend(islice(waiting, _BATCH_FOLDERS))
            if not batch:
                return False
            for owner, group in groupby(list(batch), lambda due: due.folder.owner.path):
                self._lock(owner)
                mirror.prepare(own := list(group), live)
                for due in own:
                    self._sync(mirror, due, live)
                    batch.popleft()
        except Exception as error:
            if isinstance(error, Locked):
                self._unlock()
            for due in batch:
                self._enqueue(str(due.folder.path))
            raise
        return True

    def _sync(self, mirror: "Mirror", due: "Due", live: bool) -> None:
        """One folder's fault must not hold up the others. That of the store is raised."""
        path = str(due.folder.path)
        try:
            mirror.sync(due.folder, live, due.new, due.idle)
        except Exception as error:
            if not concerns_one_folder(error):
                raise
            if path not in self._faulty and len(self._faulty) < _MOST_FOLDERS_NAMED:
                self._reply(f"MLflow lacks some of {due.folder.id}: {reason_for(error)}")
            self._faulty.add(path)
            return
        if self._faulty == {path}:
            self._reply(f"MLflow has the rest of {due.folder.id} now.")
        self._faulty.discard(path)
        self._reply(None)
        if live:
            mirror.log_live_ranks()

    def _can_wait(self, folder: Folder) -> bool:
        """A trial that ends within seconds is logged in one go, which costs half as much."""
        if folder.owner.path == folder.path:
            return False
        now = time.monotonic()
        return now - self._first_seen.setdefault(folder.path, now) < _YOUNG_TRIAL_SECONDS

    def _lock(self, owner: AnyPath) -> None:
        """Two writers for one run would log it twice."""
        if owner != self._locked:
            self._unlock()
            refusal = f"another process is logging {owner.name}"
            self._locks.enter_context(exclusive(owner / "mlflow.lock", refusal, wait_seconds=10))
            self._locked = owner

    def _unlock(self) -> None:
        self._locked = None
        self._locks.close()

    def _exit(self, status: int) -> NoReturn:
        try:
            self._unlock()  # A lease would outlive this process.
        finally:
            os._exit(status)

    def _reply(self, notice: str | None) -> None:
        with suppress(BrokenPipeError):  # The driver has died.
            os.write(self._replies, json.dumps(notice and redact_text(notice)).encode() + b"\n")


def main() -> None:
    # Slurm and systemd signal every process of a job, and this one has the interruption to record.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    collect_seldom()
    logging.disable()  # MLflow logs a traceback with each error that it raises.
    with suppress(Exception):  # `serve` meets it again, and reports it.
        importlib.import_module("orchestrator.tracking.mirror")
    if opening := sys.stdin.readline():
        output_dir, chosen, live = json.loads(opening)
        service = Service(Target(parse_path(output_dir), chosen))
        for task in (service.listen, service.watchdog):
            threading.Thread(target=task, daemon=True).start()
        service.serve(live)


if __name__ == "__main__":
    main()
