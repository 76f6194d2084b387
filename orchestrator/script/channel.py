"""A script's way to its trial: a folder that the environment names, with its terminal in it."""

from __future__ import annotations

import errno
import json
import os
import sys
from typing import Any

VARIABLE = "ORCHESTRATOR_TRIAL"
# The files in that folder.
MESSAGES, PARAMS, TRIAL, COMPOSED = "messages", "params.json", "trial.json", "composed.json"
# The stored source files; the signals that the script has caught; a request to train no further.
CODE, SIGNALS, HOLD = "code", "signals", "hold"
# A request to wait before the next report, for as long as this file is there.
HOLD_REPORT = "hold-report"
# Python's audit events, which also reach the hooks from the script's own copy of this package.
REPORT_EVENT, SAVE_EVENT = "orchestrator.report", "orchestrator.save"
ENDING_SIGNALS = (1, 2, 15)
# In {dir}: the newest checkpoints that a framework has written whole.
CHECKPOINTS = "last-checkpoints.json"
# The MLflow store that the script would have used.
OWN_MLFLOW = "ORCHESTRATOR_OWN_MLFLOW"
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
)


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
    sys.audit(REPORT_EVENT, numbers)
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


def is_first_rank() -> bool:
    return all(os.environ.get(name, "0") in ("0", "-1") for name in ("RANK", "LOCAL_RANK"))


def send(kind: str, **content: Any) -> None:
    """Of the processes that train one model together, only the first is heard."""
    if is_first_rank():
        send_from_any_rank(kind, **content)


def send_from_any_rank(kind: str, **content: Any) -> None:
    """Through the terminal, so that it keeps its place among the printed lines."""
    line = "\x1b_orchestrator " + json.dumps({"kind": kind, **content}) + "\n"
    try:
        with open(os.open(path_of(MESSAGES), os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
            terminal.write(line.encode())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO):  # The trial is over.
            raise


def path_of(name: str) -> str:
    return os.path.join(os.environ[VARIABLE], name)


def is_inside(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(folder) + os.sep)


def say(text: str) -> None:
    print(f"[orchestrator] {text}", file=sys.stderr)


def _read(name: str) -> dict[str, Any]:
    if VARIABLE not in os.environ:
        return {}
    with open(path_of(name), "rb") as file:
        return dict(json.load(file))
