"""Sends what a training function writes to its trial's output.log."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from functools import cache
from typing import TextIO

from orchestrator.errors import OrchestratorError
from orchestrator.run.output import OutputLog
from orchestrator.store.runs import RunFolder

_POLL_SECONDS = 0.05


class Capture(ExitStack):
    """The descriptors themselves lead to the file, so it has the output of compiled code and of
    child processes too, and the last words before a crash."""

    def __init__(self, folder: RunFolder, shown: bool) -> None:
        super().__init__()
        self._log = self.enter_context(closing(OutputLog(folder)))
        self._screen = self._own_screen() if shown else None
        self._lock, over = threading.Lock(), threading.Event()
        reader = threading.Thread(target=self._read_on, args=[over], daemon=True)
        reader.start()
        self.callback(reader.join)
        self.callback(over.set)

    @contextmanager
    def redirected(self) -> Iterator[None]:
        """Only while the function runs, since the driver may be in the same process."""
        with ExitStack() as stack:
            stack.callback(self._catch_up)
            _flush()
            for descriptor in (1, 2):
                stack.callback(os.close, original := os.dup(descriptor))
                stack.callback(os.dup2, original, descriptor)
                os.dup2(self._log.fileno(), descriptor)
            stack.enter_context(redirect_stdout(_stream(1)))
            stack.enter_context(redirect_stderr(_stream(2)))
            stack.callback(_flush)
            yield

    def _own_screen(self) -> TextIO:
        """A notebook's standard output does not lead through the descriptor."""
        with suppress(OSError, AttributeError):
            if sys.stdout.fileno() == 1:
                return self.enter_context(open(os.dup(1), "w", errors="replace"))
        return sys.stdout

    def _read_on(self, over: threading.Event) -> None:
        while not over.wait(_POLL_SECONDS):
            with suppress(OSError, OrchestratorError):  # The worker's next save meets it too.
                self._catch_up()
                self._log.store()

    def _catch_up(self) -> None:
        with self._lock:
            self._log.notice_appended()
            if self._screen and (text := self._log.unshown()):
                self._screen.write(text)
                self._screen.flush()


@cache
def _stream(descriptor: int) -> TextIO:
    """It stays open, since a logging handler may keep it."""
    return open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):  # The disk is full, or the function has closed it.
            stream.flush()
