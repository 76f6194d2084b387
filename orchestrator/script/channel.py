"""A script's way to its trial: a folder that the environment names, with a pipe in it."""

from __future__ import annotations

import errno
import json
import os
from typing import Any

VARIABLE = "ORCHESTRATOR_TRIAL"
# The files in that folder.
MESSAGES, PARAMS, TRIAL = "messages", "params.json", "trial.json"


def report(step: float | None = None, **metrics: Any) -> None:
    """Reports numbers, such as `report(val_loss=0.3)`. Outside a trial it does nothing.

    A call that has the objective is one report. `step` numbers it, so that one which comes again
    after a restart replaces the earlier one.
    """
    if VARIABLE not in os.environ:
        return
    numbers = {}
    for name, value in (metrics if step is None else {**metrics, "step": step}).items():
        number = as_number(value)
        if number is None:
            raise TypeError(f"orchestrator.report: {name} is not one number: {value!r:.80}")
        numbers[name] = number
    send("report", metrics=numbers)


def params() -> dict[str, Any]:
    """The trial's parameters by the names that were typed. Outside a trial there are none."""
    return _read(PARAMS)


def trial() -> dict[str, Any]:
    return _read(TRIAL)


def as_number(value: Any) -> float | None:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return None


def send(kind: str, **content: Any) -> None:
    """Of the processes that train one model together, only the first is heard."""
    if any(os.environ.get(name, "0") not in ("0", "-1") for name in ("RANK", "LOCAL_RANK")):
        return
    line = json.dumps({"kind": kind, **content}, default=str) + "\n"
    try:
        pipe = os.open(os.path.join(os.environ[VARIABLE], MESSAGES), os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENXIO):  # The trial is over.
            return
        raise
    os.set_blocking(pipe, True)
    with open(pipe, "wb") as file:
        file.write(line.encode())


def _read(name: str) -> dict[str, Any]:
    if VARIABLE not in os.environ:
        return {}
    with open(os.path.join(os.environ[VARIABLE], name), "rb") as file:
        return dict(json.load(file))
