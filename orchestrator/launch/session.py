"""Starts a private Ray that stays on loopback, or joins a cluster."""

import importlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from orchestrator.launch.interrupts import abortable, handlers_kept, uninterrupted
from orchestrator.launch.janitor import Janitor
from orchestrator.launch.joining import (
    cluster_of_this_machine,
    failure_explained,
    require_joinable,
)
from orchestrator.launch.resources import Machine, this_machine

_PRIVATE_RAY = {
    # Makes every Ray process bind to, and advertise, loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    # By default Ray lets every other process on the machine starve its workers.
    "RAY_worker_niceness": "0",
    # Tune's actors have an environment of their own, so they never get a prestarted worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # Workers stay in the janitor's process group, with whatever they start.
    "RAY_process_group_cleanup_enabled": "0",
}
# Jobs and events are small, and datasets are memory-mapped files.
_OBJECT_STORE_BYTES = 512 << 20
# Ray adds 67 bytes to this path for its sockets, whose paths can have 107.
_LONGEST_TEMP_ROOT = 20


@contextmanager
def ray_session(address: str | None) -> Iterator[bool]:
    """Yields whether it is the caller's own: one that is open already is used, and left open."""
    if ray.is_initialized():
        yield True
        return
    # Ray would keep the token of this process's earlier session.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
    with ExitStack() as stack:
        with handlers_kept(), chdir(_trusted_folder()):
            if address:
                stack.callback(_shut_down)
                _join(address)
            else:
                _start_private(stack)
        yield False


def _shut_down(janitor: Janitor | None = None) -> None:
    """A Ray that is left half shut down would hold up the exit for a minute."""
    with uninterrupted():
        try:
            ray.shutdown()
        finally:
            if janitor:
                janitor.clean_up()


def _trusted_folder() -> Path:
    """Workers import from the folder in which Ray was started, so that must not be a download."""
    root = Path(__file__).resolve().parents[2]
    is_checkout = (root / "pyproject.toml").is_file()
    return root if is_checkout else Path(root.anchor)


def cluster_machines() -> list[Machine]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Machine(node.get("CPU", 0), node.get("GPU", 0), in_cluster=True) for node in resources]


def _join(address: str) -> None:
    address = cluster_of_this_machine() if address == "auto" else address
    on_loopback = address.rpartition(":")[0] in ("127.0.0.1", "localhost")
    with failure_explained(address), _loopback_only() if on_loopback else nullcontext():
        require_joinable(address)
        ray.init(address, logging_level=logging.ERROR)


def _start_private(stack: ExitStack) -> None:
    root = tempfile.gettempdir()
    short = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
    temp_dir = tempfile.mkdtemp(prefix="ray-", dir=root if short else "/tmp")
    janitor = Janitor(temp_dir)
    stack.callback(_shut_down, janitor)
    janitor.watch(stack.enter_context(abortable()))
    machine = this_machine()
    with _loopback_only(), mock.patch("ray._private.services.ConsolePopen", janitor.start_process):
        ray.init(
            "local",
            num_cpus=int(machine.cpus),
            num_gpus=int(machine.gpus),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=temp_dir,
        )


@contextmanager
def _loopback_only() -> Iterator[None]:
    """All that this project does to Ray's private parts. tests/test_isolation.py checks it.

    The API server calls the cloud metadata address, even with usage statistics off, and the
    autoscaler's monitor has nothing to do on one machine.
    """
    start_raylet = Node.start_raylet

    def start_raylet_and_import_tune(*arguments: Any, **options: Any) -> None:
        start_raylet(*arguments, **options)
        # The raylet takes two seconds to come up, which Ray would spend asleep.
        importlib.import_module("ray.tune")

    with (
        mock.patch.dict(os.environ, _PRIVATE_RAY),
        mock.patch.object(Node, "start_raylet", start_raylet_and_import_tune),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # It would answer SIGTERM with a stack dump.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        mock.patch.object(Node, "start_api_server", lambda *_, **__: None),
        mock.patch.object(Node, "start_monitor", lambda *_, **__: None),
    ):
        yield
