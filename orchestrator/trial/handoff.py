"""Turns a function that calls back into an iterator, as a worker needs its runs to be."""

import ctypes
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any

_UNWINDING_SECONDS = 10


class Stopped(BaseException):
    """Unwinds the function. It passes through `except Exception`."""


def callbacks_of(function: Callable[[Callable[[Any], None]], Any]) -> Generator[Any, None, Any]:
    """Yields what `function` passes to its argument, and returns what it returns.

    It runs in a thread, but only while the consumer waits. Closing the generator stops it.
    """
    to_consumer: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    turn, stopping = threading.Semaphore(0), threading.Event()

    def hand_over(value: Any) -> None:
        if not stopping.is_set():
            to_consumer.put(("called", value))
            turn.acquire()
        if stopping.is_set():
            raise Stopped

    def run() -> None:
        try:
            to_consumer.put(("returned", function(hand_over)))
        except BaseException as error:
            to_consumer.put(("raised", error))

    thread = threading.Thread(target=run, name="trainer", daemon=True)
    thread.start()
    try:
        while True:
            try:
                what, value = to_consumer.get()
            except KeyboardInterrupt:
                # Signals reach only the main thread, and the function may be far from a call.
                identity = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(Stopped))
                raise
            if what == "returned":
                return value
            if what == "raised":
                raise value
            yield value
            turn.release()
    finally:
        stopping.set()
        turn.release()
        thread.join(_UNWINDING_SECONDS)
