"""Stores that another version of MLflow, or another user, made."""

import sqlite3
from contextlib import closing

import pytest
from alembic.script import ScriptDirectory

from orchestrator.errors import OrchestratorError
from orchestrator.tracking.connection import connect
from orchestrator.tracking.finding import Finder
from orchestrator.tracking.target import Target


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


def test_whoever_joins_an_experiment_hears_where_its_artifacts_go(tmp_path):
    first, second, said = Target(tmp_path / "first"), Target(tmp_path / "second"), []
    client = connect(first)
    for target in (first, first, second):
        Finder(client, target, said.append).experiment_id("shared")
    assert len(said) == 1 and first.artifact_root.as_uri() in said[0]
