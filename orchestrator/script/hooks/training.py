"""How a framework's training reports, waits to be ended, and goes on from a checkpoint."""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from typing import Any

from .. import channel

_trainings = 0


def numbers_in(metrics: Any) -> dict[str, float]:
    numbers = {name: channel.as_number(value) for name, value in metrics.items()}
    return {name: v for name, v in numbers.items() if v is not None and name != "epoch"}


def send_metrics(metrics: Any, step: int | None, saves: bool = False) -> None:
    """A validation during training has a step. Any other evaluation gives final metrics."""
    if step is None:
        channel.send("evaluation", metrics=numbers_in(metrics))
    elif channel.trial()["frameworks_report"]:
        channel.send("validation", metrics={**numbers_in(metrics), "step": step}, saves=bool(saves))


def hold_if_asked(is_first: bool) -> None:
    """Before a batch, every save is over. The trial may then end the script."""
    if is_first and os.path.exists(channel.path_of(channel.HOLD)):
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        channel.send("held")
        while True:
            time.sleep(60)


def begin_training() -> str | None:
    """Returns the checkpoint to go on from. A script that trains twice always starts afresh."""
    global _trainings
    _trainings += 1
    channel.send("training")
    trial = channel.trial()
    if _trainings > 1:
        _store_checkpoints([])
    if not (trial["frameworks_resume"] and trial["frameworks_report"]):
        return None
    for path, witness, version in reversed(_stored_checkpoints()):
        path, witness = (os.path.join(trial["dir"], name) for name in (path, witness))
        if os.path.exists(witness) and version in (None, os.stat(witness).st_mtime_ns):
            channel.say(f"Going on from {path}.")
            channel.send("resuming")
            return str(path)
    return None


def remember(path: str, witness: str) -> None:
    """`witness` is the file written last. Another trial may overwrite one outside {dir}."""
    if _trainings > 1 or not os.path.exists(witness):
        return
    folder = channel.trial()["dir"]
    if channel.is_inside(path, folder):
        entry: list[Any] = [os.path.relpath(path, folder), os.path.relpath(witness, folder), None]
    else:
        entry = [os.path.abspath(path), os.path.abspath(witness), os.stat(witness).st_mtime_ns]
    _store_checkpoints([*_stored_checkpoints()[-2:], entry])


def _stored_checkpoints() -> list[Any]:
    path = os.path.join(channel.trial()["dir"], channel.CHECKPOINTS)
    if not os.path.exists(path):
        return []
    with open(path, "rb") as file:
        stored = json.load(file)
    return list(stored["checkpoints"]) if stored["format_version"] == 1 else []


def _store_checkpoints(entries: list[Any]) -> None:
    path = os.path.join(channel.trial()["dir"], channel.CHECKPOINTS)
    aside = f"{path}.{os.getpid()}"
    with open(aside, "w") as file:
        json.dump({"format_version": 1, "checkpoints": entries}, file)
    os.replace(aside, path)
