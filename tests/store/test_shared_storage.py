"""Runs and sweeps whose output_dir is in S3, or on a network file system."""

import os
import random
import shutil
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

import orchestrator
from orchestrator.api.syncing import sync
from orchestrator.store import outages, paths
from orchestrator.store.files import files_below
from orchestrator.store.locks import SHARED_MARK
from orchestrator.store.lookup import Store
from orchestrator.store.paths import parse_path
from orchestrator.store.s3_path import S3Path
from orchestrator.tracking.target import Target
from tests.support import (
    NOISY,
    QUICK,
    assert_same_run,
    logged_steps,
    mlflow_client,
    mlflow_runs,
    wait_until,
    write_experiment,
)

SMALL = (*NOISY, "launcher=local", "data.limit=100", "train.epochs=4")


@pytest.fixture
def in_s3(bucket):
    return f"output_dir={bucket}/out"


def test_every_verb_works_on_a_run_in_s3(cli, bucket, in_s3, tmp_path):
    local = cli.ok(*QUICK, "schedule=constant", "train.log_every=2")
    shutil.move("outputs", "local")
    local = cli.ok("resume", "last", "output_dir=local")
    run = cli.ok(*QUICK, "schedule=constant", "train.log_every=2", "train.epochs=2", in_s3)
    run = cli.ok("resume", run["run"][:5], "train.epochs=3", in_s3)
    assert run["dir"] == f"{bucket}/out/runs/{run['run']}"
    assert_same_run(run, local)
    assert cli.ok("diff", run["dir"], local["dir"])["same_weights"]
    assert cli.ok("eval", run["dir"])["metrics"]["test_loss"] == run["metrics"]["test_loss"]
    assert cli.ok(f"reload={run['checkpoints']['last']}", "train.epochs=1")["dir"].startswith(
        bucket
    )
    assert cli.ok(f"reload={local['dir']}", "train.epochs=1", in_s3)["dir"].startswith(bucket)
    assert [listed["status"] for listed in cli.ok("runs", in_s3)] == ["finished"] * 4
    cli.ok("export", run["run"], in_s3, "--output", "exported")
    assert cli.ok("diff", "exported", local["dir"])["same_weights"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "local"]
    assert not [name for name in files_below(parse_path(bucket)) if ".lock" in name]


def test_results_in_s3_work_from_python(cli, in_s3):
    run = orchestrator.train(*QUICK, in_s3)
    assert orchestrator.evaluate(run).metrics["val_loss"] == run.metrics["val_loss"]
    assert orchestrator.load_state(run.best_checkpoint).keys()
    assert orchestrator.train({"reload": run.last_checkpoint}, "train.epochs=1").epochs == 1


class Killed(BaseException):
    pass


@contextmanager
def changes_in_s3(after, killed_at=None):
    """Yields the changes from the first whose key has `after`. None lands from `killed_at` on."""
    keys = []

    def counted(method):
        def change(path, *arguments, **options):
            if ".lock" not in path.name and (keys or after in path.key):
                keys.append(path.key)
                if killed_at is not None and len(keys) > killed_at:
                    raise Killed
            return method(path, *arguments, **options)

        return change

    methods = {name: counted(getattr(S3Path, name)) for name in ("write_bytes", "unlink")}
    ending = nullcontext() if killed_at is None else pytest.raises(Killed)
    with mock.patch.multiple(S3Path, **methods), ending:
        yield keys


def test_a_kill_before_any_request_of_an_epoch_resumes_exactly(cli, bucket, without_pictures):
    with changes_in_s3("epoch-0003") as changes:
        whole = cli.ok(*SMALL, f"output_dir={bucket}/whole")
    # Two files, the manifest and the history are written, and an older checkpoint goes.
    count = next(number for number, key in enumerate(changes) if "epoch-0004" in key)
    assert count >= 7
    for number in range(count + 1):
        with changes_in_s3("epoch-0003", number):
            cli(*SMALL, f"output_dir={bucket}/{number}")
        done = cli("resume", "last", f"output_dir={bucket}/{number}", "--json")
        assert "goes back" not in done.err
        assert_same_run(done.json, whole)
        kept = files_below(parse_path(done.json["dir"]) / "checkpoints")
        assert kept.keys() == files_below(parse_path(whole["dir"]) / "checkpoints").keys()


@pytest.mark.parametrize("kills", [4, pytest.param(30, marks=pytest.mark.long)])
def test_a_sweep_that_is_killed_between_two_requests_resumes_exactly(
    cli, bucket, without_charts, kills
):
    words = ("-m", *SMALL, "train.epochs=2", "optim.lr=0.01,0.02", "sweep.max_concurrent=1")
    with changes_in_s3("/trials/") as changes:
        whole = cli.ok(*words, f"output_dir={bucket}/whole")
    for number in random.Random(0).sample(range(len(changes)), min(kills, len(changes))):
        with changes_in_s3("/trials/", number):
            cli(*words, f"output_dir={bucket}/{number}")
        resumed = cli.ok("resume", "last", f"output_dir={bucket}/{number}")
        for trial, expected in zip(resumed["trials"], whole["trials"], strict=True):
            assert_same_run(trial, expected)


@pytest.mark.parametrize(
    "method",
    [
        ("sweep.scheduler=pbt", "sweep.pbt.every=1"),
        ("sweep.scheduler=asha", "sweep.max_disk_gb=0.00001", "sweep.keep_top=1"),
    ],
)
def test_a_sweep_in_s3_ends_as_a_local_one_does(cli, in_s3, without_charts, method):
    def summary(*where):
        words = ("-m", *QUICK, "optim.lr=interval(0.01,0.2)", "sweep.search=random", *method)
        sweep = cli.ok(*words, "sweep.trials=3", *where)
        sweep = cli.ok("resume", sweep["dir"], "sweep.trials=4")
        assert parse_path(cli.ok("report", sweep["dir"])["report"]).is_file()
        return [
            (t["params"], t["status"], t["metrics"]["val_loss"], bool(t["checkpoints"]["best"]))
            for t in sweep["trials"]
        ]

    assert summary(in_s3) == summary()


@pytest.mark.long
def test_each_machine_builds_its_own_mlflow_store(
    tracked_cli, bucket, in_s3, tmp_path, monkeypatch
):
    run = tracked_cli.ok(*QUICK, in_s3)
    first = os.environ["ORCHESTRATOR_CACHE"]
    assert Target(parse_path(f"{bucket}/out")).sqlite_file.is_relative_to(first)
    client = mlflow_client(f"{bucket}/out")
    assert logged_steps(client, run["mlflow_run"]) == [1, 2, 3]
    assert "config.yaml" in [file.path for file in client.list_artifacts(run["mlflow_run"])]

    (tmp_path / "other").mkdir()
    for template in Path(first).glob("mlflow-*.db"):
        shutil.copy(template, tmp_path / "other")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "other"))
        tracked_cli.ok("resume", "last", "train.epochs=4", in_s3)
        other = mlflow_client(f"{bucket}/out")
        assert [logged_steps(other, r.info.run_id) for r in mlflow_runs(other)] == [[1, 2, 3, 4]]

    store = Store.at(f"{bucket}/out")
    assert sync(store, Target(store.path), pytest.fail, everything=False) == 1
    assert [logged_steps(client, r.info.run_id) for r in mlflow_runs(client)] == [[1, 2, 3, 4]]
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "other"))
    assert orchestrator.log_model(run["dir"]).startswith((tmp_path / "other").as_uri())


def test_a_trainers_files_reach_s3_and_come_back_on_a_resume(cli, in_s3, tmp_path):
    words = write_experiment(
        tmp_path,
        "own",
        """
        # @package _global_
        trainer: {_target_: own.train}
        """,
    )
    (tmp_path / "configs" / "own.py").write_text(
        "def train(config, context):\n"
        "    (context.artifacts / 'logs').mkdir(exist_ok=True)\n"
        "    with (context.artifacts / 'logs' / 'log.txt').open('a') as log:\n"
        "        for epoch in context.epochs():\n"
        "            print(epoch, file=log)\n"
        "            (context.artifacts / f'{epoch - 1}.txt').unlink(missing_ok=True)\n"
        "            (context.artifacts / f'{epoch}.txt').touch()\n"
        "            context.report({'val_loss': epoch}, state=epoch)\n"
    )
    cli.ok(*words, "launcher=local", "train.epochs=2", in_s3)
    run = cli.ok("resume", "last", "train.epochs=9", "train.patience=2", in_s3)
    assert run["status"] == "stopped"
    assert [file.name for file in parse_path(run["dir"]).glob("artifacts/?.txt")] == ["3.txt"]
    assert parse_path(f"{run['dir']}/artifacts/logs/log.txt").read_bytes() == b"1\n2\n3\n"


def test_bad_storage_is_refused_before_training(cli, bucket, relay):
    assert "Create the bucket" in cli.refused(*QUICK, f"output_dir={bucket}-not/out")
    assert "s3://BUCKET/FOLDER" in cli.refused(*QUICK, "output_dir=gs://bucket/out")
    assert "hush" not in cli.refused(*QUICK, "output_dir='s3://key:hush@bucket/out'")
    assert "is no run" in cli.refused("eval", f"{bucket}/nothing")
    assert "no bucket" in cli.refused("runs", f"output_dir={bucket}-not/out")
    assert "local path" in cli.refused("export", "last", "--output", f"{bucket}/model")
    relay.cut = True
    assert "AWS_ENDPOINT_URL" in cli.refused(*QUICK, f"output_dir={bucket}/out")
    assert "AWS_ENDPOINT_URL" in cli("runs", f"output_dir={bucket}/out").err


def test_a_long_outage_stops_the_run_and_names_the_resume(cli, in_s3, relay, monkeypatch):
    whole, write = cli.ok(*SMALL), S3Path.write_bytes

    def cut_in_epoch_3(path, *arguments):
        relay.cut |= "epoch-0003" in path.key
        write(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(outages, "PATIENCE_SECONDS", 1)
        patch.setattr(S3Path, "write_bytes", cut_in_epoch_3)
        patch.setenv("ORCHESTRATOR_LEASE_SECONDS", "1")
        done = cli(*SMALL, in_s3)
    relay.cut = False
    assert done.status == 1 and "Traceback" not in done.err
    # The lease could not be given back, and its holder is this process, which lives on.
    wait_until(lambda: cli.ok("runs", in_s3)[0]["status"] == "interrupted")
    assert_same_run(cli.ok(*done.err.split()[-3:]), whole)


def test_ctrl_c_does_not_wait_for_an_outage(cli, in_s3, relay, monkeypatch):
    def cut_and_interrupt(*_):
        relay.cut = True
        raise KeyboardInterrupt

    monkeypatch.setattr("orchestrator.api.sweeping.drive", cut_and_interrupt)
    monkeypatch.setattr("botocore.endpoint.time", mock.Mock(wraps=time, sleep=pytest.fail))
    assert cli("-m", *QUICK, "seed=1,2", in_s3).status == 130


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """Folders under `nfs` count as a network mount."""
    table = [*psutil.disk_partitions(all=True)]
    table.append(SimpleNamespace(mountpoint=str(tmp_path / "nfs"), fstype="nfs4"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr(paths, "_mount_point", lambda path: path)
    (tmp_path / "nfs").mkdir()
    return tmp_path / "nfs"


def test_a_network_folder_gets_neither_sqlite_nor_kernel_locks(cli, mounted, tmp_path):
    (tmp_path / "link").symlink_to(mounted)
    with mock.patch("fcntl.flock", side_effect=OSError("No locks available")):
        run = cli.ok(*QUICK, "output_dir=link/out")
    assert run["status"] == "finished"
    assert (mounted / "out" / SHARED_MARK).exists()
    database = Target(tmp_path / "link" / "out").sqlite_file
    assert database.is_relative_to(os.environ["ORCHESTRATOR_CACHE"])
    assert database == Target(mounted / "out").sqlite_file
    assert Target(tmp_path / "out").sqlite_file == tmp_path / "out" / "mlflow.db"


def test_a_cache_on_the_network_is_no_place_for_sqlite(mounted, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(mounted / "cache"))
    monkeypatch.setattr("orchestrator.tracking.target._LOCAL_DISK", tmp_path)
    own = tmp_path / f"orchestrator-{os.getuid()}"
    assert Target(mounted / "out").sqlite_file.is_relative_to(own)
