"""What a script has logged by itself, for its run in MLflow."""

from typing import Any

from orchestrator.store.records import Record


class Logged(Record):
    FILE = "logged.json"
    IF_LOST = "What the script logged by itself is left out."

    params: dict[str, Any] = {}
    tags: dict[str, str] = {}
    # Each is a name, a value that is None unless it is finite, a step and a time.
    points: list[tuple[str, float | None, int, float]] = []
