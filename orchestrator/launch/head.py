"""Tells the user how to go on when a cluster's head is lost, since Ray then kills the driver."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOK_EVERY_SECONDS = 2.0
_ANSWER_SECONDS = 10


@contextmanager
def head_watched(address: str, way_on: Callable[[], str]) -> Iterator[None]:
    """From a thread, because the main one is stuck in Ray. A head may also come back."""
    over = threading.Event()

    def keep_watch() -> None:
        was_there = True
        while not over.wait(_LOOK_EVERY_SECONDS):
            is_there = _listens(address)
            if was_there and not is_there and not over.is_set():
                logging.getLogger("orchestrator").warning(
                    "Ray's head at %s does not answer. Unless it comes back, Ray ends this "
                    "command, by default after 60 s. To go on in another cluster: %s",
                    address,
                    way_on(),
                )
            was_there = is_there

    threading.Thread(target=keep_watch, name="head", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
    except OSError:
        return False
    return True
