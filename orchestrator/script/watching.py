"""Tells a trial which files its script touches, in their order among the script's reports."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import channel, names

_CONFIGS = (".yaml", ".yml", ".toml", ".gin", ".json", ".ini", ".cfg")
_MOST_MODELS = 1000


class Watcher:
    def __init__(self, trial: dict[str, Any]) -> None:
        self._trial, self._code = trial, os.path.realpath(channel.path_of(channel.CODE))
        self._models: set[str] = set()
        self._read: set[tuple[str, float]] = set()
        # While one rank waits, the others would go on saving.
        self._can_hold = os.environ.get("WORLD_SIZE", "1") == "1"
        self._has_reported = self._awaits_save = False

    def start(self) -> None:
        sys.addaudithook(self._audit)
        if self._trial["pattern"]:
            before_printing(self._trial["pattern"], self._before_report)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            self._touch(path, bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND)
        elif event == "os.rename":
            self._touch(arguments[1], writes=True)
        elif event == channel.SAVE_EVENT:
            self._touch(arguments[0], writes=True)
        elif event == channel.REPORT_EVENT and arguments[0].keys() & self._trial["objectives"]:
            self._before_report()

    def _touch(self, given: Any, writes: bool) -> None:
        if not isinstance(given, (str, os.PathLike)) or channel.VARIABLE not in os.environ:
            return
        with suppress(OSError, ValueError):  # The script's own call meets the same.
            path = os.path.abspath(os.fsdecode(given))
            if not writes and path.endswith(_CONFIGS) and os.path.isfile(self._code + path):
                self._note_read(path)
            if path.startswith(self._code):  # A mirror hands its files to the project.
                path = path[len(self._code) :]
            elif path.startswith((os.environ[channel.VARIABLE], "/dev/", "/proc/")):
                return
            use = self._trial["taken"].get(path)
            if use and (writes or use == "all"):
                channel.send_from_any_rank("taken", path=path)
                os._exit(1)
            if writes and not names.is_record(path):
                self._note_write(path)

    def _note_read(self, path: str) -> None:
        version = (path, os.stat(path).st_mtime)
        if version not in self._read and not os.path.islink(self._code + path):
            self._read.add(version)
            channel.send_from_any_rank("read", path=path)

    def _note_write(self, path: str) -> None:
        if self._awaits_save:
            self._awaits_save = False
            channel.send("saving")
        is_outside = self._trial["in_sweep"] and not path.startswith(self._trial["dir"] + os.sep)
        if is_outside and names.may_be_model(path) and len(self._models) < _MOST_MODELS:
            self._models.add(path)
            channel.send_from_any_rank("wrote", path=path)

    def _before_report(self) -> None:
        """Here a script is between two saves, however far apart the files of one lie."""
        if not self._can_hold or channel.VARIABLE not in os.environ:
            return
        if not self._has_reported:
            with suppress(FileNotFoundError):  # Its signals now concern the trial.
                os.replace(own_signals(), channel.path_of(channel.SIGNALS))
            channel.send("holds")
        self._has_reported = self._awaits_save = True
        if os.path.exists(hold := channel.path_of(channel.HOLD_REPORT)):
            self._can_hold = False  # Its handler of SIGTERM may still report.
            channel.send("held_report")
            while os.path.exists(hold):
                time.sleep(0.02)


def own_signals() -> str:
    """Where a Python that a shell script has started notes its signals, until it reports."""
    return channel.path_of(f"{channel.SIGNALS}-{os.getpid()}")


def before_printing(pattern: str, act: Callable[[], None]) -> None:
    """Acts once for each line that matches: before its value, or if it is redrawn, its end."""

    def watch(stream: Any) -> None:
        write, line, has_acted = stream.write, "", False

        def watching(text: str) -> Any:
            nonlocal line, has_acted
            # Libraries write bytes to see whether that fails.
            lines = (line[-4096:] + text).split("\n") if isinstance(text, str) else [line]
            for number, line in enumerate(lines, 1):
                is_whole = number < len(lines)
                is_final, shown = is_whole or "\r" not in line, line.rstrip("\r").split("\r")[-1]
                if is_final and not has_acted and re.search(pattern, shown):
                    has_acted = True
                    act()
                has_acted &= not is_whole
            return write(text)

        stream.write = watching

    for stream in filter(None, (sys.stdout, sys.stderr)):
        watch(stream)
