"""Writes a run's first params and metrics, and a sweep's ranks, straight into a SQLite store.

MLflow's client takes longer over them than a small trial takes to train. This is used only on the
schema that tests/tracking/test_bulk.py compares it on; any other store goes through the client.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from math import isnan
from pathlib import Path
from typing import Self

from mlflow.entities import Metric

_TESTED_SCHEMA = "f4a9b2c7d1e6"
_METRICS = (
    "(key, value, timestamp, step, is_nan, run_uuid) "
    "SELECT ?, ?, ?, ?, ?, run_uuid FROM runs WHERE run_uuid = ?"
)


class BulkWriter:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @classmethod
    def open(cls, database: Path | None) -> Self | None:
        if database is None or not database.is_file():
            return None
        connection = sqlite3.connect(database, timeout=20)
        if connection.execute("SELECT * FROM alembic_version").fetchall() == [(_TESTED_SCHEMA,)]:
            return cls(connection)
        connection.close()
        return None

    def add(
        self, metrics: Mapping[str, Sequence[Metric]], params: Mapping[str, dict[str, str]] = {}
    ) -> None:
        """By run id. Params are new, no metric has a later point, and none is infinite."""
        stored = [
            (m.key, 0.0 if isnan(m.value) else m.value, m.timestamp, m.step, isnan(m.value), run_id)
            for run_id, points in metrics.items()
            for m in sorted(points, key=lambda m: (m.step, m.timestamp))
        ]
        latest = {(row[0], row[-1]): row for row in stored}
        with self._connection as transaction:
            transaction.executemany(
                "INSERT INTO params (key, value, run_uuid) VALUES (?, ?, ?)",
                [(*item, run_id) for run_id, values in params.items() for item in values.items()],
            )
            transaction.executemany(f"INSERT OR IGNORE INTO metrics {_METRICS}", stored)
            transaction.executemany(f"REPLACE INTO latest_metrics {_METRICS}", latest.values())
