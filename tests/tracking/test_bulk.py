import json
import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.store.runs import RunFolder
from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.target import Target
from tests.support import QUICK


def stored_rows(target):
    with closing(sqlite3.connect(target.sqlite_file)) as connection:
        (run_id,) = connection.execute("SELECT run_uuid FROM runs").fetchone()
        return {
            table: {
                tuple(value for value in row if value != run_id)
                for row in connection.execute(f"SELECT * FROM {table}")
            }
            for table in ("params", "metrics", "latest_metrics", "tags")
        }


def test_it_stores_the_very_rows_that_mlflows_client_does(cli, tmp_path, monkeypatch):
    run = RunFolder(Path(cli.ok(*QUICK, "train.log_every=2", '+vars.note="it\'s; --"')["dir"]))
    lines = run.history()
    lines[1]["val_err5"] = lines[2]["train_err5"] = None
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    direct, through_client = Target(tmp_path / "direct"), Target(tmp_path / "client")

    Mirror(direct, print).sync(run, live=False, new=True)
    assert BulkWriter.open(direct.sqlite_file), "MLflow's schema has changed: test the new one"
    monkeypatch.setattr("orchestrator.tracking.bulk._TESTED_SCHEMA", "another")
    Mirror(through_client, print).sync(run, live=False, new=True)

    assert len(stored_rows(direct)["metrics"]) > 30
    assert stored_rows(direct) == stored_rows(through_client)
