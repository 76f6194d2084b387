"""How long the process that writes to MLflow goes on once its driver has finished."""

import threading
import time
from collections.abc import Callable

_STALL_SECONDS = 30
# After a signal, or the driver's death. Slurm and Kubernetes allow 30 s.
_HURRIED_STALL_SECONDS = 5
HURRIED_SECONDS = 20
_WORK_SECONDS = 0.1


def wait_until_hopeless(hurry: threading.Event, on_work: Callable[[], None]) -> None:
    """Use of the CPU tells a long import or upload from a store that does not answer."""
    worked, stalled_since, hurried_since = time.process_time(), time.monotonic(), None
    while True:
        time.sleep(0.25)
        now = time.monotonic()
        if time.process_time() - worked > _WORK_SECONDS:
            worked, stalled_since = time.process_time(), now
            on_work()
        if hurry.is_set():
            hurried_since = hurried_since or now
        if now - stalled_since > (_HURRIED_STALL_SECONDS if hurried_since else _STALL_SECONDS):
            return
        if hurried_since and now - hurried_since > HURRIED_SECONDS:
            return
