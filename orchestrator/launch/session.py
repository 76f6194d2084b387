"""Starts a private Ray that stays on loopback, or joins a cluster."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import ray

from orchestrator.launch import ray_private
from orchestrator.launch.interrupts import abortable, handlers_kept, uninterrupted
from orchestrator.launch.janitor import Janitor
from orchestrator.launch.joining import join
from orchestrator.launch.resources import Machine, this_machine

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
    with ExitStack() as stack:
        with handlers_kept(), chdir(_trusted_folder()):
            if address:
                stack.callback(_shut_down)
                join(address)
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


def _start_private(stack: ExitStack) -> None:
    root = tempfile.gettempdir()
    short = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
    temp_dir = tempfile.mkdtemp(prefix="ray-", dir=root if short else "/tmp")
    janitor = Janitor(temp_dir)
    stack.callback(_shut_down, janitor)
    janitor.watch(stack.enter_context(abortable()))
    machine = this_machine()
    ray_private.init_local(
        temp_dir,
        janitor.start_process,
        num_cpus=int(machine.cpus),
        num_gpus=int(machine.gpus),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
    )
