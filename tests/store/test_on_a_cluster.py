"""Nodes that share nothing with the driver but a bucket."""

import json
import socket

import pytest

from orchestrator.store.lookup import Store
from tests.clusters import Cluster
from tests.support import NOISY, assert_same_run, wait_until

SMALL = (*NOISY, "data.limit=100", "train.epochs=30")


@pytest.fixture(scope="module")
def cluster(s3_server):
    environment = s3_server.environment | {"ORCHESTRATOR_LEASE_SECONDS": "6"}
    with Cluster(environment=environment) as cluster, cluster.joined():
        cluster.add_nodes(2)
        yield cluster


def test_nodes_that_cannot_reach_the_storage_are_named_first(cli, cluster, bucket, tmp_path):
    # The same path is another folder in each process, as on a disk that is not shared.
    message = cli.refused(*SMALL, "output_dir=/proc/self/cwd/out")
    assert "2 of 2 node(s)" in message and "does not see the driver's" in message
    assert not list((tmp_path / "out").iterdir())

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        cut_off = cluster.add_node(environment={"AWS_ENDPOINT_URL_S3": url})
        message = cli.refused(*SMALL, f"output_dir={bucket}")
        cluster.remove(cut_off)
    assert "1 of 3 node(s)" in message and cut_off.id[:8] in message


def test_nodes_that_cannot_read_the_data_are_named_first(cli, cluster, bucket, tmp_path):
    rows = [f"{n},{n % 2}" for n in range(40)]
    (tmp_path / "rows.csv").write_text("\n".join(["x,y", *rows]))
    words = ("+exp=table", "data.path=/proc/self/cwd/rows.csv", "data.label=y")
    assert "cannot read /proc/self/cwd/rows.csv" in cli.refused(*words, f"output_dir={bucket}")


def test_a_sweep_in_s3_survives_a_node_and_then_its_driver(
    cli, shell, cluster, bucket, without_charts
):
    words = ("-m", *SMALL, "optim.lr=0.01,0.02")
    whole = cli.ok(*words, "launcher=local")
    driver, store = shell.start(*words, f"output_dir={bucket}", "--json"), Store.at(bucket)

    def both_train():
        trials = [trial for sweep in store.top_level() for trial in sweep.trials()]
        return len(trials) == 2 and all(trial.history() for trial in trials) and trials

    trials = wait_until(both_train, driver)
    busy = next(trial for trial in trials if trial.outcome() is None)
    (lease,) = busy.path.glob("worker.lock-*")
    pid = json.loads(lease.read_bytes())["pid"]
    next(node for node in cluster.nodes if pid in [p.pid for p in node.workers()]).kill()
    said = shell.log_of(driver).with_suffix(".err")
    wait_until(lambda: f"{busy.id} died" in said.read_text(), driver)
    saved = busy.progress()
    wait_until(lambda: busy.progress() > saved, driver)
    driver.kill()
    driver.wait()

    assert busy.owner.status() != "finished"
    resumed = cli.ok("resume", "last", f"output_dir={bucket}", "launcher=local")
    for first, second in zip(resumed["trials"], whole["trials"], strict=True):
        assert_same_run(first, second)
