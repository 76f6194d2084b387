"""Takes runs out of MLflow."""

import re
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing

from orchestrator.store.folders import TrackingLink
from orchestrator.store.lookup import Stored

from orchestrator.tracking.connection import MlflowClient, connect  # isort: skip  (first: it quiets MLflow)
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from orchestrator.errors import OrchestratorError
from orchestrator.tracking.failures import reason_for, was_refused
from orchestrator.tracking.pages import SAVED_VIEW_TAG
from orchestrator.tracking.target import Target
from orchestrator.tracking.view import ID_TAG

_ARTIFACT_FOLDER = re.compile(r"(models/)?[\w-]+")
_NAMING_A_RUN = (
    'SELECT t.name, k."from" FROM sqlite_master t, pragma_foreign_key_list(t.name) k '
    "WHERE t.type = 'table' AND k.\"table\" = 'runs'"
)


def delete_runs(folders: list[Stored], target: Target) -> None:
    """Our own store forgets them. Any other hides them, as MLflow's UI does."""
    try:
        client = connect(target)
        for folder in folders:
            if link := TrackingLink.read_if_present(folder.path):
                if target.chosen:
                    _unless_gone(client.delete_run, link.run_id)
                if link.experiment_id and folder.owner.path == folder.path:
                    view = SAVED_VIEW_TAG + folder.id
                    _unless_gone(client.delete_experiment_tag, link.experiment_id, view)
                # Only an id can be part of a path.
                if (root := target.artifact_root) and link.run_id.isalnum():
                    shutil.rmtree(str(root / link.run_id), ignore_errors=True)
        if target.chosen is None:
            _purge(client, {folder.id for folder in folders}, target)
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        raise OrchestratorError(
            f"MLflow at {target.uri} cannot be written: {reason_for(error)}\n"
            "No folder was removed. --keep-mlflow removes it without MLflow."
        ) from None


def _purge(client: MlflowClient, ids: set[str], target: Target) -> None:
    """As `mlflow gc` does, which takes a transaction for each run.

    A script that was started again has left several runs.
    """
    assert target.sqlite_file and target.artifact_root
    with closing(sqlite3.connect(target.sqlite_file, timeout=60)) as database:
        tagged = database.execute("SELECT run_uuid, value FROM tags WHERE key = ?", [ID_TAG])
        runs = {run for run, id_ in tagged.fetchall() if id_ in ids}
        logged = database.execute("SELECT model_id, source_run_id FROM logged_models").fetchall()
        models = [model for model, run in logged if run in runs]
        for model in models:
            client._tracking_client.store._hard_delete_logged_model(model)
        for name in (*runs, *(f"models/{model}" for model in models)):
            if _ARTIFACT_FOLDER.fullmatch(name):  # Only an id can be part of a path.
                shutil.rmtree(str(target.artifact_root / name), ignore_errors=True)
        with database:
            for table, column in [*database.execute(_NAMING_A_RUN), ("runs", "run_uuid")]:
                statement = f'DELETE FROM "{table}" WHERE "{column}" = ?'
                database.executemany(statement, ([run] for run in runs))
        database.execute("VACUUM")  # Deleted rows would stay in the file's free pages.


def _unless_gone(delete: Callable[..., None], *arguments: str) -> None:
    try:
        delete(*arguments)
    except MlflowException as error:
        if not was_refused(error):
            raise
