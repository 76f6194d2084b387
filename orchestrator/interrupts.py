"""SIGINT and SIGTERM unwind the driver like Ctrl-C does. A kill at any moment is safe anyway."""

import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from orchestrator.errors import OrchestratorError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Cuts a wait short. Nothing else uses it, and without a handler it does nothing.
_WAKE_UP = signal.SIGURG
_LONGEST_ALARM_SECONDS = 1e8
_IMPORTER, _LONGEST_IMPORT_SECONDS = "<frozen importlib._bootstrap>", 60
_received: list[int] = []
_reasons_to_abort: list[str] = []


def last_signal() -> int:
    """Kept apart from the exception, which Ray replaces with a bare KeyboardInterrupt."""
    return _received[0] if _received else signal.SIGINT


def raise_if_interrupted() -> None:
    """For a signal whose exception some library swallowed."""
    if _received or _reasons_to_abort:
        raise KeyboardInterrupt


def _on_signal(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    # A second signal must not cut the clean-up short, but a third means it.
    if len(_received) != 2:
        raise KeyboardInterrupt


def install_handlers() -> None:
    for number in _SIGNALS:
        # nohup ignores SIGHUP on purpose.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _on_signal)


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Puts back the handlers that the block replaces, as Ray's compiled code does."""
    before = {number: signal.getsignal(number) for number in _SIGNALS} if _on_main_thread() else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None:
                signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals take effect after the block, unless there are three."""
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        if len(held) + len(_received) >= 3:
            raise KeyboardInterrupt

    try:
        with handlers_kept():
            for number in _SIGNALS:
                if _on_main_thread() and callable(signal.getsignal(number)):
                    signal.signal(number, hold)
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def abortable() -> Iterator[Callable[[str], None]]:
    """Yields a function with which another thread ends the block, as an error with that message."""
    on_main_thread, is_open = _on_main_thread(), True

    def abort(reason: str) -> None:
        if is_open:
            _reasons_to_abort.append(reason)
            if on_main_thread:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)

    def on_wake_up(number: int, frame: FrameType | None) -> None:
        if is_open and _reasons_to_abort and not _received:
            raise KeyboardInterrupt

    _reasons_to_abort.clear()
    before = signal.signal(_WAKE_UP, on_wake_up) if on_main_thread else None
    try:
        yield abort
    except (KeyboardInterrupt, Exception):
        is_open = False
        if _reasons_to_abort and not _received:
            raise OrchestratorError(_reasons_to_abort[0]) from None
        raise
    finally:
        is_open = False
        _reasons_to_abort.clear()
        if before is not None:
            signal.signal(_WAKE_UP, before)


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Interrupts the block like Ctrl-C after that long, if this is the main thread."""
    if math.isinf(seconds) or not _on_main_thread():
        yield
        return
    latest = time.monotonic() + seconds + _LONGEST_IMPORT_SECONDS

    def ring(number: int, frame: FrameType | None) -> None:
        # A library whose import is cut short stays broken for the trials that follow.
        files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
        if time.monotonic() > latest or _IMPORTER not in files:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.1)

    before = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM_SECONDS))
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
