"""Stores that another version of MLflow, or another user, made."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from orchestrator.errors import OrchestratorError
from orchestrator.tracking.connection import connect, own_artifacts
from orchestrator.tracking.target import Target
from tests.support import QUICK


def store_at_revision(folder, revision=None):
    """By default, as the version of MLflow before the last migration left it."""
    from mlflow.store.db.utils import _get_alembic_config

    scripts = ScriptDirectory.from_config(_get_alembic_config(""))
    connect(Target(folder / "made")).create_experiment("earlier")
    # Moved, since this process keeps the store that it has opened.
    target = Target((folder / "made").rename(folder / "outputs"))
    with closing(sqlite3.connect(target.sqlite_file)) as store, store:
        revision = revision or scripts.get_revision("head").down_revision
        store.execute("UPDATE alembic_version SET version_num = ?", [revision])
    return target


def test_the_own_store_is_upgraded_and_one_that_was_named_is_left_alone(tmp_path):
    own = store_at_revision(tmp_path)
    with pytest.raises(OrchestratorError, match="-m mlflow db upgrade"):
        connect(Target(tmp_path, own.uri))
    assert connect(own).get_experiment_by_name("earlier")


def test_a_store_from_a_later_version_is_explained(tmp_path):
    with pytest.raises(OrchestratorError, match="a later version"):
        connect(store_at_revision(tmp_path, "ffffffffffff"))


def test_in_a_shared_database_each_users_artifacts_stay_in_their_own_folder(tracked_cli, postgres):
    uri = postgres.new_database()
    for user in ("first", "second"):
        run = tracked_cli.ok(*QUICK, f"output_dir={user}", f"tracking.uri='{uri}'")
    client = connect(Target(Path("second"), uri))
    own = Path("second", "mlartifacts").resolve()
    logged = client.create_logged_model(client.get_run(run["mlflow_run"]).info.experiment_id)
    own_artifacts(
        Target(own.parent, uri), "logged_models", logged.model_id, logged.artifact_location
    )

    assert client.get_logged_model(logged.model_id).artifact_location.startswith(own.as_uri())
    assert "config.yaml" in {each.path for each in client.list_artifacts(run["mlflow_run"])}
    for user in ("first", "second"):
        assert len(list(Path(user, "mlartifacts").glob("*/artifacts/config.yaml"))) == 1
