"""One run or sweep, and the drivers that work on it one after another."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from orchestrator.store.files import whole_folders
from orchestrator.store.lookup import Store, Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import EpochLine, RunFolder

_STUCK_SECONDS = 300


class Stuck(Exception):
    pass


class Subject:
    def __init__(self, words: Sequence[str], output_dir: AnyPath, logs: Path) -> None:
        self._words, self.store, self._logs = words, Store(output_dir), logs
        self.launches = 0
        self.driver: psutil.Popen | None = None

    @property
    def folder(self) -> Stored | None:
        return next(iter(self.store.top_level()), None)

    @property
    def log(self) -> Path:
        return self._logs / f"{self.store.path.name}-{self.launches}.log"

    def launch(self) -> None:
        """A resume, unless every driver so far died before it had made the folder."""
        words = ("resume", "last") if self.folder else self._words
        self.launches += 1
        with self.log.open("w") as log:
            self.driver = psutil.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "orchestrator",
                    *words,
                    f"output_dir='{self.store.path}'",
                ],
                cwd=self._logs,
                env=os.environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_for(self, condition: Callable[[], object], pause: float = 0.05) -> bool:
        """False if the driver ends first."""
        deadline = time.monotonic() + _STUCK_SECONDS
        while self.driver.poll() is None:
            if condition():
                return True
            if time.monotonic() > deadline:
                raise Stuck(f"nothing happened for {_STUCK_SECONDS} s: see {self.log}")
            time.sleep(pause)
        return False

    def wait_for_epochs(self, epochs: int) -> None:
        self.wait_for(lambda: self.epochs() >= epochs)

    def wait_for_end(self) -> int:
        self.wait_for(lambda: False)
        return self.driver.returncode

    def runs(self) -> list[RunFolder]:
        folder = self.folder
        return [folder] if isinstance(folder, RunFolder) else folder.trials() if folder else []

    def histories(self) -> dict[RunFolder, list[EpochLine]]:
        return {run: run.history() for run in self.runs()}

    def epochs(self) -> int:
        return sum(map(len, self.histories().values()))

    def has_ended(self) -> bool:
        return bool((folder := self.folder) and folder.outcome())


def is_saving(run: RunFolder) -> bool:
    """Whether a checkpoint is half written, or half removed."""
    names = {path.name for path in run.checkpoints.glob("*")}
    return bool(names - {path.name for path in whole_folders(run.checkpoints)})
