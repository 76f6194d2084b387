"""What the driver looks out for while Tune runs, with actors that train nothing."""

import socket
from types import SimpleNamespace

import pytest
import ray
from ray.air.execution.resources.request import ResourceRequest

from orchestrator.api.request import Request
from orchestrator.api.training import validated
from orchestrator.errors import OrchestratorError
from orchestrator.launch import monitor
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.monitor import Monitor
from orchestrator.launch.ray_private import tune_patched
from orchestrator.launch.resources import Allocation
from tests.support import wait_until

TWO_WORKERS = Allocation(1, 0, slots=1, workers=2)
BUSY = SimpleNamespace(running=1, say=print, stop_request=lambda: None)


def config_of(*words):
    return validated(Request(list(words)).tree())


def test_a_node_without_the_data_is_named_and_half_a_placement_is_given_up(
    cluster, tmp_path, monkeypatch
):
    class Idle:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    monkeypatch.setattr("orchestrator.launch.monitor._SECONDS_TO_REPLACE", 0)
    nodes, data, homes, failures = cluster.add_nodes(2), tmp_path / "data", [], []
    with cluster.connected(), tune_patched({}, session_goes_on=True) as actors:
        data.mkdir()
        watch = Monitor(BUSY, TWO_WORKERS, config_of("+exp=cifar", f"data.path='{data}'"), actors)
        data.rmdir()
        with pytest.raises(OrchestratorError, match=r"data: node .* cannot read"):
            wait_until(watch.poll, seconds=60)

        watch = Monitor(BUSY, TWO_WORKERS, config_of(), actors)
        request = ResourceRequest([{"CPU": 1}, {"CPU": 1}])
        actor = actors.manager.add_actor(Idle, {}, request, on_error=lambda *_: failures.append(1))

        def turn():
            watch.poll()
            actors.manager.schedule_actor_task(
                actor, "node", on_result=lambda _, id: homes.append(id)
            )
            actors.manager.next(timeout=0.1)

        wait_until(lambda: turn() or homes)
        assert not actors.missing_a_node()
        next(node for node in nodes if node.id != homes[0]).kill()
        wait_until(lambda: turn() or failures, seconds=60)
        wait_until(lambda: ray.available_resources().get("CPU") == 1, seconds=60)


def test_a_lost_head_is_reported_with_the_way_on(monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_HEAD_POLL_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with monitor.head_monitored(f"127.0.0.1:{port}", lambda: "resume it"):
            for _ in range(2):
                server.accept()[0].close()
            assert not caplog.messages
            # Keeps the port, but refuses from now on.
            server.shutdown(socket.SHUT_RDWR)
            (message,) = wait_until(lambda: caplog.messages, seconds=60)
    assert message.endswith("resume it")


def test_the_local_launcher_goes_by_the_cluster_that_gets_its_workers():
    words = ("launcher=local", "cluster.address=127.0.0.1:1")
    assert Launcher(config_of(*words, "resources.workers=2")).joins_cluster
    assert not Launcher(config_of(*words)).joins_cluster
