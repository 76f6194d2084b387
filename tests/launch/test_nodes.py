"""Nodes and drivers that come and go."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from tests.launch.puppet import meanwhile, node_of
from tests.support import (
    NOISY,
    assert_same_run,
    logged_steps,
    mlflow_client,
    saved_epochs,
    wait_until,
)
from tests.test_isolation import can_run

pytestmark = pytest.mark.usefixtures("without_charts")

# Whatever the driver puts in its working and temporary folders, no other process sees.
OWN_DISK = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs own "$0" && cd "$0" && exec "$@"']


def epochs_under_way(worker):
    """Of the trial whose lock it holds."""
    with suppress(psutil.Error, OSError):
        for file in worker.open_files():
            if file.path.endswith("worker.lock"):
                return Path(file.path).with_name("metrics.jsonl").read_text().count("\n")
    return 0


def freeze_within(worker, epochs):
    worker.suspend()
    if not (within := epochs_under_way(worker) in epochs):
        worker.resume()
    return within


def test_a_sweep_survives_the_loss_of_a_node(cli, shell, cluster, tmp_path):
    doomed, spared = cluster.add_nodes(2)
    output_dir, private = tmp_path / "shared", tmp_path / "private"
    private.mkdir()
    hidden = can_run(*OWN_DISK, private, "true")
    words = ("-m", *NOISY, "optim.lr=0.01,0.02,0.05", "sweep.fuse=off", "train.epochs=30")
    words += ("data.limit=200",)

    driver = shell.start(
        *(*words, f"output_dir={output_dir}", "--json"),
        prefix=[*OWN_DISK, private] if hidden else (),
        env={"TMPDIR": str(private)},
    )
    (worker,) = wait_until(doomed.workers, driver)
    wait_until(lambda: epochs_under_way(worker) and freeze_within(worker, range(4, 29)), driver)
    doomed.kill()
    done = shell.finish(driver)

    assert done.status == 0, done.err
    assert done.err.count("died") == 1 and "Traceback" not in done.err
    undisturbed, client = cli.ok(*words, "launcher=local"), mlflow_client(output_dir)
    for trial, expected in zip(done.json["trials"], undisturbed["trials"], strict=True):
        assert_same_run(trial, expected)
        assert logged_steps(client, trial["mlflow_run"]) == list(range(1, 31))
    assert not hidden or not list(private.iterdir())
    wait_until(lambda: not spared.workers())
    stored = [path.read_bytes() for path in output_dir.rglob("*") if path.is_file()]
    assert cluster.token.encode() not in b"".join([*stored, (done.out + done.err).encode()])


@pytest.mark.long
def test_a_run_without_nodes_stops_and_later_waits_for_the_autoscaler(
    cli, cluster, puppet, tmp_path
):
    node = cluster.add_node()

    def preempt():
        wait_until(lambda: saved_epochs(tmp_path / "outputs"))
        cluster.preempt(node)

    with meanwhile(preempt):
        stranded = cli(*puppet.words, "trainer.hold=2", "cluster.wait_minutes=0.02")
    assert stranded.status == 1 and stranded.out.count("died") == 1
    assert "only 0 CPU(s)" in stranded.out and "cluster.wait_minutes" in stranded.err
    (run,) = cli.ok("runs")
    assert (run["status"], run["epochs"]) == ("interrupted", 1)

    def scale_up():
        # What an autoscaler goes by.
        wait_until(
            lambda: "autoscales: true" in Path(run["dir"], "artifacts/config.yaml").read_text()
        )
        wait_until(lambda: any(g["state"] == "PENDING" for g in placement_groups()))
        cluster.add_node(gpus=1)

    puppet.let_go()
    with meanwhile(scale_up):
        done = cli("resume", "last", "cluster.autoscales=true", "resources.gpus=1", "--json")
    assert "Waiting for the autoscaler" in done.err and "1 GPU(s)" in done.err
    assert (done.json["status"], done.json["epochs"]) == ("finished", 3)
    assert [start["from"] for start in puppet.starts()] == [0, 1]


def placement_groups():
    return ray.util.placement_group_table().values()


@pytest.mark.long
def test_trials_share_cards_on_reused_workers_and_spread_to_a_new_node(cli, cluster, puppet):
    first = cluster.add_node(cpus=3, gpus=1)
    refusal = cli.refused(*puppet.words, "resources.cpus=4")
    assert "only 3 CPU(s) and 1 GPU(s)." in refusal

    def grow():
        try:
            wait_until(lambda: len(puppet.starts()) >= 2)
            cluster.add_node(cpus=1, gpus=1)
            wait_until(lambda: len(puppet.starts()) >= 3)
        finally:
            puppet.let_go()

    with meanwhile(grow):
        sweep = cli.ok("-m", *puppet.words, "trainer.hold=1", "seed=range(6)", "resources.gpus=0.5")
    assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 6
    starts = puppet.starts()
    assert [node_of(start, cluster) is first for start in starts[:3]] == [True, True, False]
    assert {start["card"] for start in starts} == {"0"}
    assert len({start["worker"] for start in starts}) == 3


def assert_cluster_is_freed(puppet):
    wait_until(lambda: not any(map(psutil.pid_exists, [s["pid"] for s in puppet.starts()])))
    wait_until(lambda: all(group["state"] == "REMOVED" for group in placement_groups()))
    wait_until(lambda: ray.available_resources().get("CPU") == 1)


@pytest.mark.long
def test_a_driver_that_is_stopped_or_killed_frees_the_cluster(cli, shell, cluster, puppet):
    cluster.add_node(gpus=1)
    words = (*puppet.words, "trainer.hold=1")

    def interrupt():
        wait_until(puppet.starts)
        os.kill(os.getpid(), signal.SIGINT)

    # As in a notebook, whose connection to Ray outlives the call.
    with cluster.connected():
        with meanwhile(interrupt):
            assert cli(*words).status == 130
        assert_cluster_is_freed(puppet)

        driver = shell.start(*words, env={"AWS_SECRET_ACCESS_KEY": "the driver's"})
        wait_until(lambda: len(puppet.starts()) == 2, driver)
        # It takes the GPU without being asked to.
        assert not ray.available_resources().get("GPU") and puppet.starts()[1]["card"] == "0"
        assert puppet.starts()[1]["key"] is None
        driver.kill()
        assert_cluster_is_freed(puppet)


def test_a_worker_that_the_memory_monitor_kills_is_not_retried(cli, cluster, puppet):
    # Any machine is fuller than this.
    cluster.add_node(environment={"RAY_memory_usage_threshold": "0.0001"})
    done = cli(*puppet.words, "trainer.hold=1", "--json")
    assert (done.status, done.json["status"]) == (1, "failed")
    assert done.json["reason"].startswith("Out of memory") and "died" not in done.err
