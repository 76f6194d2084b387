"""A team's MLflow server, on PostgreSQL and S3, behind a password."""

import socket
from pathlib import Path

import pytest

import orchestrator
from tests.faults.support import assert_shown_once, suggested
from tests.support import QUICK
from tests.tracking.gateway import PASSWORD

pytestmark = pytest.mark.usefixtures("without_charts")


def files_with_password(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 10
    return [path for path in files if PASSWORD.encode() in path.read_bytes()]


def test_a_run_is_shown_resumed_by_its_mlflow_id_and_logged_as_a_model(
    shell, tracked_cli, gateway, mlflow_server, s3_server, tmp_path, monkeypatch
):
    gateway.password = f"a/b#c@{PASSWORD}?d"
    first = shell.ok(*QUICK, *gateway.words, "train.log_every=2")
    assert "Give the URI again" in tracked_cli.refused(
        "resume", first["mlflow_run"], "train.epochs=5"
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", gateway.uri)

    result = tracked_cli.ok("resume", first["mlflow_run"], "train.epochs=5")
    model = orchestrator.log_model("last")

    assert (result["mlflow_run"], result["epochs"]) == (first["mlflow_run"], 5)
    assert_shown_once(result, gateway=gateway)
    (run,) = gateway.runs()
    assert (run.data.params["optim.lr"], run.data.tags["changed.train.epochs"]) == ("0.05", "5")
    assert PASSWORD not in str(run.to_dictionary())
    assert tracked_cli.ok("ui")["url"] == f"http://127.0.0.1:{gateway.port}"
    bucket = mlflow_server.bucket.removeprefix("s3://")
    keys = [entry["Key"] for entry in s3_server.client().list_objects_v2(Bucket=bucket)["Contents"]]
    assert f"{model.removeprefix('mlflow-artifacts:/')}/MLmodel" in keys
    files = {key.rpartition("/")[2] for key in keys if run.info.run_id in key}
    assert files == {"config.yaml", "confusion_matrix.png"}
    config = gateway.client.download_artifacts(run.info.run_id, "config.yaml", str(tmp_path))
    assert "epochs: 5" in Path(config).read_text()
    assert files_with_password(tmp_path) == []
    assert not (tmp_path / "outputs" / "mlflow.db").exists()


def test_a_sweep_moves_to_the_server_with_all_of_its_trials(tracked_cli, gateway, bucket, tmp_path):
    # The driver itself uploads to this, as with a server that serves no artifacts.
    gateway.client.create_experiment(gateway.experiment, bucket)
    # PostgreSQL can store no NUL.
    space = {"optim.lr": [0.01, 0.02, 0.05]}
    settings = {"+vars.note": "a\0b", "tracking.experiment": gateway.experiment}
    orchestrator.sweep(*QUICK, "sweep.trials=2", "sweep.search=grid", settings, space=space)

    sweep = tracked_cli.ok("resume", "last", "sweep.trials=3", gateway.words[0])
    tracked_cli.ok("resume", "last", gateway.words[0])

    assert len(gateway.runs()) == 4
    assert_shown_once(sweep, gateway=gateway)
    assert "report.html" in [
        file.path for file in gateway.client.list_artifacts(sweep["mlflow_run"])
    ]
    assert files_with_password(tmp_path) == []


def test_sync_names_the_server_and_takes_credentials_in_any_way(
    cli, gateway, tmp_path, monkeypatch
):
    run = cli.ok(*QUICK, *gateway.words)
    address = f"http://127.0.0.1:{gateway.port}"
    assert (
        suggested(cli("sync").err, "sync")[2] == f"tracking.uri={address.replace('//', '//***@')}"
    )
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "wrong")
    refused = cli("sync", f"tracking.uri={address}")
    assert refused.status == 1
    assert "access was refused" in refused.err

    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    assert cli.ok("sync", f"tracking.uri={address}/") == {"synced": 1}
    assert_shown_once(run, gateway=gateway)


def test_damaged_folders_and_failed_uploads_hold_up_nothing_else(cli, gateway, without_pictures):
    runs = sorted((cli.ok(*QUICK, *gateway.words) for _ in range(5)), key=lambda run: run["run"])
    for run in runs[:4]:
        Path(run["dir"], "run.json").write_text("junk\n")
    gateway.relay = lambda path, send: (500, b"") if "mlflow-artifacts" in path else send()

    done = cli("sync", gateway.words[0])

    assert (done.status, done.err.count("run.json is damaged")) == (1, 4)
    assert f"{runs[4]['run']}: config.yaml was not uploaded" in done.err
    assert PASSWORD not in done.err
    assert_shown_once(runs[4], gateway=gateway)


def test_a_database_that_is_down_is_named_without_its_password(tracked_cli, tmp_path):
    pytest.importorskip("psycopg2", reason="psycopg2, PostgreSQL's driver, is not installed")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uri = f"postgresql+psycopg2://me:{PASSWORD}@127.0.0.1:{deaf.getsockname()[1]}/mlflow"
        done = tracked_cli(*QUICK, f"tracking.uri={uri}")
    assert done.status == 0
    assert "Connection refused" in done.out
    assert PASSWORD not in done.out + done.err
    assert files_with_password(tmp_path) == []
