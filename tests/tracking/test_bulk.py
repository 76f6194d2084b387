import json
import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.store.runs import RunFolder
from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.connection import connect
from orchestrator.tracking.mirror import Due, Mirror
from orchestrator.tracking.target import Target
from tests.support import QUICK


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
