import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.errors import StorageError
from orchestrator.store.runs import RunFolder
from orchestrator.tracking import service
from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.connection import connect
from orchestrator.tracking.mirror import Due, Mirror
from orchestrator.tracking.removal import delete_runs
from orchestrator.tracking.target import Target
from tests.support import QUICK, mlflow_runs


def stored_rows(target):
    with closing(sqlite3.connect(target.sqlite_file)) as connection:
        (run_id,) = connection.execute("SELECT run_uuid FROM runs").fetchone()
        return {
            table: {
                tuple(value for value in row if run_id not in str(value))
                for row in connection.execute(f"SELECT * FROM {table}")
            }
            for table in ("runs", "params", "metrics", "latest_metrics", "tags")
        }


def test_it_stores_the_very_rows_that_mlflows_client_does(cli, tmp_path, monkeypatch):
    run = RunFolder(Path(cli.ok(*QUICK, "train.log_every=2", '+vars.note="it\'s; --"')["dir"]))
    lines = run.history()
    lines[1]["val_err5"] = lines[2]["train_err5"] = None
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    direct, through_client = Target(tmp_path / "direct"), Target(tmp_path / "client")

    def mirror_twice(target):
        """As it trains, and after it has ended."""
        mirror, outcome = Mirror(target, print), run.path / "outcome.json"
        (run.path / "mlflow.json").unlink(missing_ok=True)
        outcome.rename(aside := tmp_path / "aside")
        for new in (True, False):
            mirror.prepare([Due(run, new)], live=True)
            mirror.sync(run, live=True, new=new)
            yield stored_rows(target)
            if new:
                aside.rename(outcome)

    written = list(mirror_twice(direct))
    assert BulkWriter.open(direct.sqlite_file), "MLflow's schema has changed: test the new one"
    monkeypatch.setattr("orchestrator.tracking.bulk._TESTED_SCHEMA", "another")

    assert len(written[1]["metrics"]) > len(written[0]["metrics"]) > 30
    assert written == list(mirror_twice(through_client))


def test_a_run_that_was_deleted_in_mlflow_is_logged_anew(cli, tmp_path):
    run = RunFolder(Path(cli.ok(*QUICK)["dir"]))
    (run.path / "outcome.json").rename(aside := tmp_path / "aside")
    mirror, client = Mirror(target := Target(tmp_path / "store"), print), connect(target)
    mirror.prepare([Due(run, new=True)], live=True)
    mirror.sync(run, live=True, new=True)
    client.delete_run(first := run.mlflow_run)
    aside.rename(run.path / "outcome.json")

    mirror.prepare([Due(run)], live=True)
    mirror.sync(run, live=True)

    assert run.mlflow_run != first
    assert client.get_run(run.mlflow_run).info.status == "FINISHED"
    assert len(client.get_metric_history(run.mlflow_run, "val_loss")) == 3


def test_a_deleted_run_does_not_double_the_others_of_its_batch(cli, tmp_path):
    deleted, other = (RunFolder(Path(cli.ok(*QUICK)["dir"])) for _ in range(2))
    (deleted.path / "outcome.json").rename(aside := tmp_path / "aside")
    (other.path / "mlflow.json").unlink(missing_ok=True)
    mirror, client = Mirror(target := Target(tmp_path / "store"), print), connect(target)
    mirror.sync(deleted, live=True)
    client.delete_run(deleted.mlflow_run)
    aside.rename(deleted.path / "outcome.json")

    mirror.prepare(batch := [Due(deleted), Due(other, new=True)], live=True)
    for due in batch:
        mirror.sync(due.folder, live=True, new=due.new)

    logged = sorted(run.info.run_id for run in mlflow_runs(client))
    assert logged == sorted([deleted.mlflow_run, other.mlflow_run])


def test_a_param_that_someone_else_logged_does_not_stop_the_writer(cli, tmp_path):
    run = RunFolder(Path(cli.ok(*QUICK)["dir"]))
    (run.path / "outcome.json").rename(aside := tmp_path / "aside")
    mirror, client = Mirror(target := Target(tmp_path / "store"), print), connect(target)
    mirror.sync(run, live=True)
    client.log_param(run.mlflow_run, "vars.late", "1")
    record = run.record()
    record.model_copy(update={"config": record.config | {"vars": {"late": 1}}}).write(run.path)
    aside.rename(run.path / "outcome.json")

    mirror.prepare([Due(run)], live=True)
    mirror.sync(run, live=True)

    assert client.get_run(run.mlflow_run).info.status == "FINISHED"


def test_an_outage_while_a_batch_is_gathered_loses_none_of_it(cli, tmp_path, monkeypatch):
    runs = [RunFolder(Path(cli.ok(*QUICK)["dir"])) for _ in range(2)]
    stored_at, outages = service.stored_at, [runs[1].path]

    def failing_once(path):
        if path in outages:
            outages.clear()
            raise StorageError("The storage does not answer.")
        return stored_at(path)

    monkeypatch.setattr(service, "stored_at", failing_once)
    with monkeypatch.context() as patch:
        patch.setattr("os.dup2", lambda *descriptors: None)
        writer = service.Service(target := Target(tmp_path / "store"))
    for run in runs:
        writer._enqueue(str(run.path))

    with pytest.raises(StorageError):
        writer._sync_changed(live=True, closing=False)
    writer._sync_changed(live=True, closing=False)
    writer._unlock()

    assert len(mlflow_runs(connect(target))) == 2


def test_a_purge_removes_no_folder_that_a_damaged_store_names(cli, tmp_path):
    run = RunFolder(Path(cli.ok(*QUICK)["dir"]))
    Mirror(target := Target(tmp_path / "store"), print).sync(run, live=False)
    (kept := tmp_path / "kept").mkdir()
    with closing(sqlite3.connect(target.sqlite_file)) as store, store:
        store.execute("UPDATE tags SET run_uuid = ?", [str(kept)])

    delete_runs([run], target)

    assert kept.is_dir()
