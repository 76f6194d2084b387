"""Opens an MLflow store, creating a SQLite one safely and following it when it has moved."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from orchestrator.errors import OrchestratorError
from orchestrator.locations import cache_dir
from orchestrator.store.files import replace_file
from orchestrator.tracking.target import ARTIFACTS, QUIET_MLFLOW, Target, with_escaped_password

# MLflow reads these when it is imported.
os.environ.update(QUIET_MLFLOW)

from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking import MlflowClient
from mlflow.version import VERSION
from sqlalchemy import NullPool, create_engine, func, select, text
from sqlalchemy.exc import OperationalError

__all__ = ["MlflowClient", "connect", "own_artifacts", "own_location"]

_ADVISORY_LOCK = int.from_bytes(b"orch")
_LONGEST_TURN = "120s"
_ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}
_KEYS = {"runs": "run_uuid", "logged_models": "model_id"}


def connect(target: Target) -> MlflowClient:
    if database := target.sqlite_file:
        root = database.with_name(ARTIFACTS)
        database.parent.mkdir(parents=True, exist_ok=True)
        with _lock(database):
            if not database.exists():
                _create(database, root)
            if target.chosen is None:
                _follow_move(database, root)
    uri = with_escaped_password(target.uri)
    with nullcontext() if database or target.is_server else _turn_to_open(uri):
        try:
            return MlflowClient(uri)
        except MlflowException as error:
            if "out-of-date database schema" not in error.message:
                raise
    if not database or target.chosen:
        raise OrchestratorError(
            f"it was made by another version of MLflow than {VERSION}. If that was an older one, "
            f"back it up and run `{sys.executable} -m mlflow db upgrade` with its address."
        )
    with _lock(database):
        _upgrade(database)
    return MlflowClient(uri)


def own_location(target: Target, location: str) -> str:
    """Where the artifacts of a new run or model go.

    MLflow gives it a place in its experiment's folder, which in a shared database may be in
    another user's `output_dir`. A place that an administrator chose stays.
    """
    _, is_ours, rest = location.rpartition(f"/{ARTIFACTS}/")
    root = target.artifact_root
    return f"{root.as_uri()}/{rest}" if is_ours and root else location


def own_artifacts(target: Target, table: str, id_: str, location: str) -> str:
    """Points a run or model that MLflow has just made at its `own_location`, and returns that."""
    if (own := own_location(target, location)) != location:
        column, key = _ARTIFACT_COLUMNS[table], _KEYS[table]
        with create_engine(with_escaped_password(target.uri), poolclass=NullPool).begin() as store:
            statement = text(f"UPDATE {table} SET {column} = :own WHERE {key} = :id")
            store.execute(statement, {"own": own, "id": id_})
    return own


def _lock(database: Path) -> FileLock:
    return FileLock(database.with_name(f".{database.name}.lock"))


def _upgrade(database: Path) -> None:
    """On a copy, since MLflow's migrations are not atomic. SQLite's copying is."""
    with (
        tempfile.TemporaryDirectory() as aside,
        closing(sqlite3.connect(database)) as store,
        closing(sqlite3.connect(Path(aside, "mlflow.db"))) as copy,
    ):
        store.backup(copy)
        command = [
            sys.executable,
            "-P",
            "-m",
            "mlflow",
            "db",
            "upgrade",
            Target(Path(aside)).uri,
        ]
        if subprocess.run(command, capture_output=True).returncode:
            raise OrchestratorError(
                f"MLflow {VERSION} cannot upgrade it, so a later version may have made it. "
                "Install that, or move the file away and run `orchestrator sync` to rebuild it."
            )
        copy.backup(store)


@contextmanager
def _turn_to_open(uri: str) -> Iterator[None]:
    """MLflow makes its tables under no lock, and silently retries a dead database for 100 s."""
    try:
        engine = create_engine(uri, poolclass=NullPool)
    except ImportError as error:
        raise OrchestratorError(
            f"its driver is missing ({error}). pip install 'mlflow[db]' brings the usual ones."
        ) from None
    with engine.connect() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(select(func.set_config("lock_timeout", _LONGEST_TURN, True)))
            with suppress(OperationalError):  # A holder that is frozen must not block all others.
                connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        yield


def _create(database: Path, root: Path) -> None:
    """Built aside: a store whose migrations were cut short could never be opened again."""
    # The migrations take seconds, so their result is kept for the next store.
    template = cache_dir() / f"mlflow-{VERSION}-empty.db"
    if template.is_file():
        content = template.read_bytes()
    else:
        with tempfile.TemporaryDirectory() as aside:
            blank = Target(Path(aside))
            SqlAlchemyStore(blank.uri, Path(aside, root.name).as_uri()).engine.dispose()
            content = Path(aside, "mlflow.db").read_bytes()
        with suppress(OSError):  # A cache that is full or read-only costs only time.
            template.parent.mkdir(parents=True, exist_ok=True)
            replace_file(template, content)
    replace_file(database, content)
    _follow_move(database, root)


def _follow_move(database: Path, root: Path) -> None:
    """MLflow stores artifact folders as absolute paths, and has no call that changes them."""
    new = root.as_uri()
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        for (location,) in connection.execute(
            "SELECT artifact_location FROM experiments"
        ).fetchall():
            head, found, _ = (location or "").rpartition(f"/{root.name}")
            if found and head.startswith("file:") and (old := head + found) != new:
                for table, column in _ARTIFACT_COLUMNS.items():
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": old, "new": new},
                    )
