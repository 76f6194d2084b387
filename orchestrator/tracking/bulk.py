"""Writes many runs straight into a SQLite store, in one transaction.

MLflow's client takes longer over a run than a small trial takes to train. This is used only on the
schema that tests/tracking/test_bulk.py compares it on; any other store goes through the client.
"""

import math
import secrets
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from orchestrator.tracking.changes import Changes, Logged, milliseconds
from orchestrator.tracking.view import NAME_TAG, MetricPoint

_TESTED_SCHEMA = "f4a9b2c7d1e6"
_PAIR = "(key, value, run_uuid) VALUES (?, ?, ?)"
_METRIC = "(key, value, timestamp, step, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"
_LATER = "(excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"
_ID_LENGTH, _SHARED_LENGTH = 32, 3
_CACHE_KB = 16_000


class BulkWriter:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._prefix = connection, ""

    @classmethod
    def open(cls, database: Path | None) -> Self | None:
        if database is None or not database.is_file():
            return None
        connection = sqlite3.connect(database, timeout=20)
        if connection.execute("SELECT * FROM alembic_version").fetchall() == [(_TESTED_SCHEMA,)]:
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
            return cls(connection)
        connection.close()
        return None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Surrounds the other calls. It holds up every other writer, MLflow's client too."""
        # Each key's rows are sorted by id, so runs whose ids begin alike change the same few pages.
        self._prefix = secrets.token_hex(_SHARED_LENGTH)[:_SHARED_LENGTH]
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def create(
        self, experiment_id: str, created: float, user: str | None, moved: Callable[[str], str]
    ) -> Logged | None:
        """None if the experiment has been deleted. `moved` has a say in where its artifacts go."""
        found = self._connection.execute(
            "SELECT artifact_location FROM experiments "
            "WHERE experiment_id = ? AND lifecycle_stage = 'active'",
            [int(experiment_id)],
        ).fetchone()
        if found is None:
            return None
        run_id = (self._prefix + secrets.token_hex(_ID_LENGTH))[:_ID_LENGTH]
        place = moved(f"{found[0].rstrip('/')}/{run_id}/artifacts")
        self._connection.execute(
            "INSERT INTO runs (run_uuid, experiment_id, user_id, start_time, artifact_uri, status, "
            "lifecycle_stage, source_type, source_name, entry_point_name, source_version) "
            "VALUES (?, ?, ?, ?, ?, 'RUNNING', 'active', 'UNKNOWN', '', '', '')",
            [run_id, int(experiment_id), user or "unknown", milliseconds(created), place],
        )
        return Logged(run_id, experiment_id, "RUNNING", None, place)

    def apply(self, run_id: str, changes: Changes) -> bool:
        """Returns False, having written nothing, if the run has been deleted."""
        execute, each = self._connection.execute, self._connection.executemany
        active = "SELECT 1 FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
        if not execute(active, [run_id]).fetchone():
            return False

        def rows(values: Mapping[str, str]) -> list[tuple[str, str, str]]:
            return [(key, value, run_id) for key, value in values.items()]

        each(f"INSERT OR IGNORE INTO params {_PAIR}", rows(changes.params))
        each(f"REPLACE INTO tags {_PAIR}", rows(changes.tags))
        each(
            "DELETE FROM tags WHERE key = ? AND run_uuid = ?",
            [(key, run_id) for key in changes.dropped_tags],
        )
        points = [(*_stored(point), run_id) for point in changes.points]
        latest = {row[0]: row for row in sorted(points, key=lambda row: (row[3], row[2], row[1]))}
        each(f"INSERT OR IGNORE INTO metrics {_METRIC}", points)
        each(
            f"INSERT INTO latest_metrics {_METRIC} ON CONFLICT (key, run_uuid) DO UPDATE SET "
            "(value, timestamp, step, is_nan) = "
            f"(excluded.value, excluded.timestamp, excluded.step, excluded.is_nan) WHERE {_LATER}",
            latest.values(),
        )
        name, ended = changes.tags.get(NAME_TAG), changes.end_time
        if changes.ends and ended is None:
            ended = milliseconds(time.time())
        if name or changes.status:
            execute(
                "UPDATE runs SET name = coalesce(?, name), status = coalesce(?, status), "
                "end_time = coalesce(?, end_time) WHERE run_uuid = ?",
                [name, changes.status, ended, run_id],
            )
        return True


def _stored(point: MetricPoint) -> tuple[str, float, int, int, bool]:
    """SQL has neither NaN nor infinity."""
    is_nan, largest = math.isnan(point.value), sys.float_info.max
    value = 0.0 if is_nan else max(-largest, min(point.value, largest))
    return point.name, value, milliseconds(point.time), point.step, is_nan
