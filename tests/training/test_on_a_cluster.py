import pytest

from tests.clusters import Cluster
from tests.recipes import EVERY_STEP, assert_close_run
from tests.support import QUICK, saved_epochs, wait_until

WORDS = (*QUICK, "train.batch_size=8", "train.epochs=4")


@pytest.mark.long
def test_workers_on_two_nodes_outlive_one_of_them(cli, shell, tmp_path):
    alone = cli.ok(*WORDS, "output_dir=alone")
    # PyTorch's TCPStore looks up the name of its address, which must not leave this machine.
    with Cluster(environment={"RES_OPTIONS": "attempts:0"}) as cluster:
        nodes = cluster.add_nodes(3, cpus=1, gpus=1)
        words = (*WORDS, "launcher=ray", "resources.workers=2", EVERY_STEP, "--json")
        driver = shell.start(*words, env=cluster.environment)
        wait_until(lambda: saved_epochs(tmp_path / "outputs"), driver)
        busy = [node for node in nodes if node.workers("ray::Worker")]
        assert len(busy) == 2
        next(node for node in busy if not node.workers("ray::JobWorker")).kill()
        done = shell.finish(driver)
        wait_until(lambda: not any(node.workers("ray::Worker") for node in nodes), seconds=60)
    assert done.status == 0, done.err
    assert "goes on from its last checkpoint" in done.err
    assert_close_run(done.json, alone)
