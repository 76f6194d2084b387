"""What every Python of a trial does at its start, whichever libraries it then imports."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from . import channel
from .watching import Watcher, before_printing, own_signals

_DIVIDED = "ORCHESTRATOR_THREADS_DIVIDED"


def prepare() -> None:
    _replace_edited_program()
    _import_stored_code()
    # The command's own program. It may signal its children as it likes.
    if os.getpid() == os.getpgid(0) and _is_supervised():
        _note_signals(channel.path_of(channel.SIGNALS))
    elif _is_awaited_by_a_shell():
        _note_signals(own_signals())
    if "LOCAL_RANK" in os.environ or "RANK" in os.environ:
        _prepare_rank()
    Watcher(channel.trial()).start()


def _is_supervised() -> bool:
    return os.getsid(0) != os.getpid() and os.getpgid(os.getppid()) == os.getsid(0)


def _is_awaited_by_a_shell() -> bool:
    """`timeout` signals on purpose. So may a shell, to a background job: those ignore SIGINT."""
    with suppress(OSError), open(f"/proc/{os.getppid()}/comm") as parent:
        is_shell = parent.read().strip().endswith("sh")
        return is_shell and signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    return False


def _replace_edited_program() -> None:
    """A shell script may start its next program long after an edit, or by its absolute path."""
    path = os.path.abspath(getattr(sys, "argv", [""])[0])
    stored = channel.path_of(channel.CODE) + path
    if os.path.isfile(stored) and not os.path.islink(stored) and _text(stored) != _text(path):
        import subprocess

        options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        call = f"__import__('sys').modules['{__name__}'].run_stored_program()"
        os.execv(sys.executable, [sys.executable, *options, "-c", call, *sys.argv])


def run_stored_program() -> None:
    """As Python would run the file itself."""
    del sys.argv[0]
    path, names = os.path.abspath(sys.argv[0]), vars(sys.modules["__main__"])
    names["__file__"] = path
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    source = _text(channel.path_of(channel.CODE) + path)
    exec(compile(source, path, "exec", dont_inherit=True), names)


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def _import_stored_code() -> None:
    """An import may come long after the start, and so after an edit."""
    stored, get_code = channel.path_of(channel.CODE), SourceFileLoader.get_code

    def stored_or_own(self: Any, name: str) -> Any:
        path = os.path.abspath(self.path)
        if not os.path.isfile(stored + path) or os.path.islink(stored + path):
            return get_code(self, name)
        with open(stored + path, "rb") as file:
            return self.source_to_code(file.read(), path)

    SourceFileLoader.get_code = stored_or_own  # type: ignore[method-assign,assignment]


def _note_signals(path: str) -> None:
    """A script that catches a signal may end with status 0. Python writes its number here."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    signal.set_wakeup_fd(os.open(path, flags, 0o600))
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _prepare_rank() -> None:
    if "LOCAL_WORLD_SIZE" in os.environ and _DIVIDED not in os.environ:
        os.environ[_DIVIDED] = ranks = os.environ["LOCAL_WORLD_SIZE"]
        for name in channel.THREAD_VARIABLES:
            if os.environ.get(name, "").isdigit():
                os.environ[name] = str(max(int(os.environ[name]) // int(ranks), 1))
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in filter(None, streams):
        # Whole lines, or those of two ranks would mix.
        stream.reconfigure(write_through=False, line_buffering=True)
    if not channel.is_first_rank() and (pattern := channel.trial()["pattern"]):
        before_printing(pattern, lambda: channel.send_from_any_rank("ranks"))
