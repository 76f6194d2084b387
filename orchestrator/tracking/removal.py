"""Takes runs out of MLflow."""

import shutil
from collections.abc import Callable

from orchestrator.store.folders import TrackingLink
from orchestrator.store.lookup import Stored

from orchestrator.tracking.connection import connect  # isort: skip  (first: it quiets MLflow)
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from orchestrator.errors import OrchestratorError
from orchestrator.tracking.failures import reason_for, was_refused
from orchestrator.tracking.pages import SAVED_VIEW_TAG
from orchestrator.tracking.target import Target


def delete_runs(folders: list[Stored], target: Target) -> None:
    """As MLflow's own UI deletes them. Artifacts go too if they lie on this machine."""
    try:
        client = connect(target)
        for folder in folders:
            if link := TrackingLink.read_if_present(folder.path):
                _unless_gone(client.delete_run, link.run_id)
                if link.experiment_id and folder.owner.path == folder.path:
                    view = SAVED_VIEW_TAG + folder.id
                    _unless_gone(client.delete_experiment_tag, link.experiment_id, view)
                # Only an id can be part of a path.
                if (root := target.artifact_root) and link.run_id.isalnum():
                    shutil.rmtree(str(root / link.run_id), ignore_errors=True)
    except (MlflowException, SQLAlchemyError) as error:
        raise OrchestratorError(
            f"MLflow at {target.uri} cannot be written: {reason_for(error)}\n"
            "No folder was removed. --keep-mlflow removes it without MLflow."
        ) from None


def _unless_gone(delete: Callable[..., None], *arguments: str) -> None:
    try:
        delete(*arguments)
    except MlflowException as error:
        if not was_refused(error):
            raise
