import os
import signal
import socket
import threading
from contextlib import suppress

import psutil
import pytest
import ray

from orchestrator.api.request import Request
from orchestrator.api.training import validated
from orchestrator.errors import BadInput
from orchestrator.launch.resources import Machine, choose_allocation
from tests.launch.puppet import meanwhile
from tests.support import NOISY, assert_same_run, saved_epochs, wait_until


@pytest.mark.parametrize(
    ("overrides", "machines", "jobs", "expected"),
    [
        ([], [(8, 0)], 1, (8, 0, 1)),
        ([], [(8, 0)], 2, (4, 0, 2)),
        ([], [(8, 0)], 100, (1, 0, 8)),
        ([], [(8, 2)], 100, (4, 1, 2)),
        ([], [(4, 0), (8, 1)], 100, (8, 1, 1)),
        (["resources.gpus=0.25"], [(8, 1)], 100, (2, 0.25, 4)),
        (["resources.gpus=0"], [(2, 1)], 100, (1, 0, 2)),
        (["resources.cpus=3"], [(4, 0), (4, 0)], 100, (3, 0, 2)),
        (["sweep.max_concurrent=1"], [(4, 0)], 100, (4, 0, 1)),
    ],
)
def test_machines_are_shared_out(overrides, machines, jobs, expected):
    config = validated(Request(overrides).tree())
    allocation = choose_allocation(config, [Machine(*machine) for machine in machines], jobs)
    assert (allocation.cpus, allocation.gpus, allocation.slots) == expected


def test_a_request_must_fit_one_machine():
    config = validated(Request(["resources.cpus=6"]).tree())
    with pytest.raises(BadInput, match=r"resources.cpus.*only 4 CPU"):
        choose_allocation(config, [Machine(4, 0), Machine(4, 0)])


def kill_own_worker_once_training(output_dir):
    def kill():
        wait_until(lambda: saved_epochs(output_dir) >= 2)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "JobWorker" in " ".join(child.cmdline()):
                    child.kill()

    thread = threading.Thread(target=kill, daemon=True)
    thread.start()
    return thread


def test_a_killed_worker_is_replaced_with_the_same_result(cli, shared_ray, tmp_path):
    words = (*NOISY, "train.epochs=25")
    killer = kill_own_worker_once_training(tmp_path / "outputs")
    done = cli(*words, "--json")
    killer.join()
    assert "died" in done.err
    assert_same_run(done.json, cli.ok(*words, "launcher=local"))


def test_restarts_are_bounded(cli, shared_ray, tmp_path):
    kill_own_worker_once_training(tmp_path / "outputs")
    done = cli(*NOISY, "train.epochs=10000", "cluster.max_restarts=0", "--json")
    assert (done.status, done.json["status"]) == (1, "failed")
    assert "died" in done.json["reason"]


def test_sigusr1_is_left_to_the_caller_and_does_not_cut_a_sweep_short(
    cli, shared_ray, puppet, without_charts
):
    def warn():
        wait_until(puppet.starts)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: puppet.let_go())
    try:
        with meanwhile(warn):
            words = ("trainer.hold=1", "seed=0,1", "sweep.max_concurrent=1")
            sweep = cli.ok("-m", *puppet.words, *words)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 2


def test_a_sweep_that_tune_leaves_early_is_not_finished(cli, shared_ray, monkeypatch):
    monkeypatch.setattr("ray.tune.run", lambda *_, **__: None)
    done = cli("-m", *NOISY, "seed=0,1")
    assert done.status == 1 and "stopped before" in done.err
    assert cli.ok("runs")[0]["status"] == "interrupted"


def test_population_based_training_on_ray_equals_the_local_launcher(cli, shared_ray):
    words = ("-m", "+exp=digits", "data.limit=100", "train.epochs=4", "resources.cpus=1")
    words += ("optim.lr=interval(0.001,0.2)", "sweep.scheduler=pbt", "sweep.trials=8")
    on_ray, local = cli.ok(*words), cli.ok(*words, "launcher=local")
    for first, second in zip(on_ray["trials"], local["trials"], strict=True):
        assert_same_run(first, second)


def test_a_driver_joins_a_running_cluster_and_leaves_it_running(shell, shared_ray):
    address = ray.get_runtime_context().gcs_address
    run = shell.ok(*NOISY, "train.epochs=2", f"cluster.address={address}")
    assert run["status"] == "finished"
    assert len(ray._private.state.jobs()) == 2
    assert ray.cluster_resources()["CPU"] >= 1


def test_a_cluster_that_is_down_is_refused(shell):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "cluster.address" in shell.refused(f"cluster.address={address}")
