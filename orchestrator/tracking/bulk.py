"""Writes a run's first params and metrics straight into a SQLite store.

MLflow's client takes longer over them than a small trial takes to train. This is used only on the
schema that tests/tracking/test_bulk.py compares it on; any other store goes through the client.
"""

import sqlite3
from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import Self

from mlflow.entities import Metric

_TESTED_SCHEMA = "f4a9b2c7d1e6"
_METRIC_COLUMNS = "(key, value, timestamp, step, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"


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

    def fill(self, run_id: str, params: dict[str, str], metrics: Sequence[Metric]) -> None:
        """For a run that has no params or metrics yet. Values are finite or NaN."""
        stored = [
            (m.key, 0.0 if isnan(m.value) else m.value, m.timestamp, m.step, isnan(m.value), run_id)
            for m in sorted(metrics, key=lambda m: (m.step, m.timestamp))
        ]
        latest = {row[0]: row for row in stored}
        with self._connection as transaction:
            transaction.executemany(
                "INSERT INTO params (key, value, run_uuid) VALUES (?, ?, ?)",
                [(key, value, run_id) for key, value in params.items()],
            )
            transaction.executemany(f"INSERT OR IGNORE INTO metrics {_METRIC_COLUMNS}", stored)
            transaction.executemany(
                f"INSERT INTO latest_metrics {_METRIC_COLUMNS}", latest.values()
            )
