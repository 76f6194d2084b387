"""SIGINT and SIGTERM unwind the driver like Ctrl-C does. A kill at any moment is safe anyway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[int] = []


def last_signal() -> int:
    """Kept apart from the exception, which Ray replaces with a bare KeyboardInterrupt."""
    return _received[0] if _received else signal.SIGINT


def raise_if_interrupted() -> None:
    """For a signal whose exception some library swallowed."""
    if _received:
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
    """Undoes what the block does to the handlers, as `ray.init` replaces SIGTERM's."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _SIGNALS} if on_main_thread else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None:
                signal.signal(number, handler)
