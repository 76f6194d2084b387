"""Several drivers at once."""

import pytest

from orchestrator.tracking.connection import MlflowClient
from scripts.kills.audit import mlflow_faults
from tests.faults.support import assert_shown_once, folder_of
from tests.support import QUICK, mlflow_client, mlflow_runs, wait_until


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def test_four_launches_on_a_new_store_all_succeed(shell, tmp_path, request, database):
    uri = request.getfixturevalue("postgres").new_database() if database == "postgres" else ""
    # With no cache, so that MLflow's tables are really made.
    environment = {"ORCHESTRATOR_CACHE": str(tmp_path / "cache"), "MLFLOW_TRACKING_URI": uri}

    drivers = [shell.start(*QUICK, f"seed={n}", "--json", env=environment) for n in range(4)]
    results = [shell.finish(driver) for driver in drivers]

    for done in results:
        assert (done.status, done.json["status"]) == (0, "finished")
        assert "MLflow" not in done.err
    client = MlflowClient(uri) if uri else mlflow_client(tmp_path / "outputs")
    folders = [folder_of(done.json) for done in results]
    assert list(mlflow_faults(client, mlflow_runs(client), folders)) == []


def test_of_two_resumes_of_one_run_the_second_is_refused(cli, shell, pace):
    pace.allow(3)
    run = cli(*pace.words).json["run"]

    drivers = [shell.start("resume", run, "train.epochs=5", "--json") for _ in range(2)]
    (second,) = wait_until(lambda: [driver for driver in drivers if driver.poll() is not None])

    refused = shell.finish(second)
    assert refused.status == 2
    assert f"{run} is being run by another process" in refused.err
    wait_until(lambda: [run["status"] for run in cli.ok("runs")] == ["running"])
    pace.allow(5)
    (first,) = (shell.finish(driver) for driver in drivers if driver is not second)
    assert (first.status, first.json["epochs"]) == (0, 5)
    assert_shown_once(first.json)
