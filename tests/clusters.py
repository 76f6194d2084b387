"""A real Ray cluster on loopback, with token authentication and logical GPUs.

    with Cluster() as cluster:                  # a head with no CPUs
        node = cluster.add_node(cpus=1, gpus=1)
        shell.ok(..., env=cluster.environment)  # a driver as a process
        with cluster.joined():                  # or in this process, for `cli`
            ...
        node.kill()

Each node has a working folder, home, cache and temporary folder of its own, and inherits nothing
of the driver's environment but the search paths. Pass `environment` for more.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support import ROOT, is_alive, wait_until

_INHERITED = ("PATH", "LANG", "LD_LIBRARY_PATH", "OMP_WAIT_POLICY")
_QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}
# A killed node refuses at once and is soon given up. One that is only slow has a long time.
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
    "health_check_timeout_ms": 60_000,
}


class Node:
    def __init__(self, folder, options, environment):
        self.folder, self._log = folder, folder / "node.log"
        for name in ("work", "home", "tmp"):
            (folder / name).mkdir(parents=True)
        own = {"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(ROOT)}
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        options = {"temp_dir": str(folder / "ray"), **options}
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-P", ROOT / "tests" / "ray_node.py", json.dumps(options)],
                cwd=folder / "work",
                env=inherited | _QUIET_RAY | own | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self):
        def ready():
            text = self._log.read_text()
            assert self.process.poll() is None, text
            return [line.split() for line in text.splitlines() if line.startswith("ready ")]

        _, self.address, self.id = wait_until(ready)[0]
        return self

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return [p for p in (self.process, *self.process.children(True)) if is_alive(p)]
        return []

    def workers(self, title="ray::JobWorker"):
        """The processes of its actors, by the start of their title."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return found

    def kill(self):
        """SIGKILL to all its processes, as in a power cut: none sees another one go."""
        family = set()
        while fresh := set(self.processes()) - family:
            family |= fresh
            for process in fresh:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()
        wait_until(lambda: not any(map(is_alive, family)))


class Cluster:
    def __init__(self, cpus=0, gpus=0, environment=None, settings=None):
        """`cpus` and `gpus` are the head's, `environment` is every node's, `settings` are Ray's."""
        # Short, since Ray's sockets go inside.
        self.folder = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))
        self.token = secrets.token_hex(32)
        self._secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        self._shared, self.nodes = self._secret | (environment or {}), []
        settings = _QUICK_TO_NOTICE | (settings or {})
        try:
            self.head = self._start(cpus, gpus, None, _system_config=settings).wait_until_ready()
        except BaseException:
            self.close()
            raise
        self.address = self.head.address
        # What a driver needs.
        self.environment = self._secret | {"RAY_ADDRESS": self.address}

    def add_node(self, cpus=1, gpus=0, environment=None):
        return self.add_nodes(1, cpus, gpus, environment)[0]

    def add_nodes(self, count, cpus=1, gpus=0, environment=None):
        """Starts them side by side."""
        nodes = [
            self._start(cpus, gpus, environment, gcs_address=self.address) for _ in range(count)
        ]
        return [node.wait_until_ready() for node in nodes]

    def _start(self, cpus, gpus, environment, **options):
        name = f"n{len(self.nodes)}"
        options |= {"num_cpus": cpus, "num_gpus": gpus, "node_name": name}
        self.nodes.append(Node(self.folder / name, options, self._shared | (environment or {})))
        return self.nodes[-1]

    def joined(self):
        """Within it, commands in this process and its children use this cluster."""
        return mock.patch.dict(os.environ, self.environment)

    @contextmanager
    def connected(self):
        """Within it, this process can call Ray itself."""
        from orchestrator.launch.session import ray_session

        with self.joined(), ray_session(self.address):
            yield

    def remove(self, *nodes):
        """Kills them, and waits until the head knows."""
        import ray

        for node in nodes:
            node.kill()
        gone = {node.id for node in nodes}
        with self.connected():
            wait_until(lambda: not gone & {n["NodeID"] for n in ray.nodes() if n["Alive"]})

    def preempt(self, node):
        """As a cloud does: Ray is told first. This process has to be connected."""
        import ray
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        head = ray._raylet.GcsClient(address=self.address)
        accepted, why_not = head.drain_node(node.id, DRAIN_NODE_REASON_PREEMPTION, "a test", 1)
        assert accepted, why_not
        node.kill()

    def close(self):
        for node in self.nodes:
            if node.process.poll() is None:
                node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
