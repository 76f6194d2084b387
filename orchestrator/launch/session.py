"""Starts a private Ray that stays on loopback, or one that nodes join, or joins a cluster."""

import logging
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from orchestrator import supervisor
from orchestrator.errors import BadInput
from orchestrator.interrupts import abortable, handlers_kept, uninterrupted
from orchestrator.launch import ray_private
from orchestrator.launch.resources import Machine, this_machine
from orchestrator.launch.template import Template

# Jobs and events are small, and datasets are memory-mapped files.
_OBJECT_STORE_BYTES = 512 << 20
# Ray adds 67 bytes to its folder's path for its sockets, whose paths can have 107.
_LONGEST_TEMP_ROOT = 18
# Ray cannot go on without these, and would wait for them for ever.
_VITAL = ("raylet", "gcs_server")
_ANSWER_SECONDS = 10
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ABOUT_TOKENS = (
    "`ray get-auth-token` on the head prints the token. Put it in ~/.ray/auth_token, in a file "
    "that RAY_AUTH_TOKEN_PATH names, or in RAY_AUTH_TOKEN. RAY_AUTH_MODE has to be the same as "
    "the cluster's: token, or disabled."
)


@contextmanager
def ray_session(
    address: str | None,
    machine: Callable[[], Machine] = this_machine,
    template: Callable[[], Template | None] = lambda: None,
) -> Iterator[bool]:
    """Yields whether it is the caller's own: one that is open already is used, and left open."""
    if ray.is_initialized():
        yield True
        return
    with ExitStack() as stack:
        with handlers_kept(), chdir(trusted_folder()):
            if address:
                stack.callback(_shut_down)
                _join(address)
            else:
                _start_private(stack, machine(), template=template())
        yield False


@contextmanager
def head_session(host: str, token: str) -> Iterator[str]:
    """A head that takes no work itself. Yields the address at which nodes join it."""
    with ExitStack() as stack:
        with handlers_kept(), chdir(trusted_folder()):
            _start_private(stack, Machine(0, 0), host, token)
        yield ray.get_runtime_context().gcs_address


@contextmanager
def worker_node(
    head: str, host: str, size: Machine, name: str, on_death: Callable[[str], None]
) -> Iterator[None]:
    """A node of that head, on ports and in a folder of its own."""
    processes = _RayProcesses()
    try:
        processes.watch(on_death)
        ray_private.start_node(
            processes.ray_folder,
            processes.start,
            gcs_address=head,
            node_ip_address=host,
            node_name=name,
            num_cpus=int(size.cpus),
            num_gpus=int(size.gpus),
            object_store_memory=_OBJECT_STORE_BYTES,
        )
        yield
    finally:
        processes.end()


class _RayProcesses:
    """Those of a private Ray, under a supervisor that ends them and removes their folder.

    `ray.shutdown` returns while workers are still alive, and after a SIGKILL of the driver Ray's
    agents linger for a minute.
    """

    def __init__(self, template: Template | None = None) -> None:
        root = tempfile.gettempdir()
        short = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
        folder = tempfile.mkdtemp(prefix="ray-", dir=root if short else "/tmp")
        # Ray opens its own folder to all, so that lies in a closed one.
        self.ray_folder = f"{folder}/r"
        self._supervisor = subprocess.Popen(
            supervisor.command_line("group", folder), stdin=subprocess.PIPE, process_group=0
        )
        self._vital: dict[str, subprocess.Popen[bytes]] = {}
        self._over = threading.Event()
        self._template, self._stub = template, template and template.listen(folder)

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Takes the place of `Popen` for Ray."""
        command = ray_private.through_stub(command, self._stub) if self._stub else command
        process = subprocess.Popen(command, process_group=self._supervisor.pid, **options)
        if (name := os.path.basename(command[0])) in _VITAL:
            self._vital[name] = process
        return process

    def watch(self, on_death: Callable[[str], None]) -> None:
        """`on_death` is called from another thread, with what to tell the user."""

        def keep_watch() -> None:
            while not self._over.wait(0.2):
                for name, process in list(self._vital.items()):
                    if (status := process.poll()) is not None:
                        how = f"by signal {-status}" if status < 0 else f"with status {status}"
                        on_death(f"Ray cannot go on: its {name} was ended {how}.")
                        return

        threading.Thread(target=keep_watch, name="ray-watch", daemon=True).start()

    def end(self) -> None:
        self._over.set()
        self._supervisor.communicate()
        if self._template:
            self._template.end()


def _shut_down(processes: _RayProcesses | None = None) -> None:
    """A Ray that is left half shut down would hold up the exit for a minute."""
    with uninterrupted():
        try:
            ray.shutdown()
        finally:
            if processes:
                processes.end()


def trusted_folder() -> Path:
    """Workers import from the folder in which Ray was started, so that must not be a download."""
    root = Path(__file__).resolve().parents[2]
    is_checkout = (root / "pyproject.toml").is_file()
    return root if is_checkout else Path(root.anchor)


def cluster_machines() -> list[Machine]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Machine(node.get("CPU", 0), node.get("GPU", 0), in_cluster=True) for node in resources]


def _start_private(
    stack: ExitStack,
    machine: Machine,
    host: str | None = None,
    token: str | None = None,
    template: Template | None = None,
) -> None:
    processes = _RayProcesses(template)
    stack.callback(_shut_down, processes)
    processes.watch(stack.enter_context(abortable()))
    ray_private.init_local(
        processes.ray_folder,
        processes.start,
        host,
        token,
        num_cpus=int(machine.cpus),
        num_gpus=int(machine.gpus),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
    )


def _join(address: str) -> None:
    """Says at once why it cannot. Ray itself would retry for minutes."""
    address = _cluster_of_this_machine() if address == "auto" else address
    try:
        with ray_private.starting(address.rpartition(":")[0] in ("127.0.0.1", "localhost")):
            _require_joinable(address)
            ray.init(address, logging_level=logging.ERROR)
        return
    except ray.exceptions.AuthenticationError:
        reason = f"the token is missing or wrong. {_ABOUT_TOKENS}"
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error.__cause__ or error)
    raise BadInput(f"cluster.address: cannot join the Ray at {address}: {reason}")


def connect(address: str) -> socket.socket:
    """Raises if nothing listens."""
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS)


def _cluster_of_this_machine() -> str:
    running, latest = ray_private.local_clusters()
    if latest in running or len(running) == 1:
        return str(latest if latest in running else next(iter(running)))
    found = f"several Rays ({', '.join(sorted(running))})" if running else "no Ray"
    raise BadInput(f"cluster.address: auto finds {found} on this machine. Give HOST:PORT.")


def _require_joinable(address: str) -> None:
    if _first_answer(address).startswith((b"HTTP/", b"<")):
        raise ConnectionError(
            "a web server answers there, such as Ray's dashboard. Give the port that "
            "`ray start --head` printed, which by default is 6379."
        )
    if not ray_private.has_local_node(address, _ANSWER_SECONDS):
        raise ConnectionError(
            "this machine is not one of its nodes. Run the command on one, or first make this "
            f"one a node that takes no work: ray start --address={address} --num-cpus=0 "
            "--num-gpus=0"
        )


def _first_answer(address: str) -> bytes:
    # A server that is silent or hangs up is no web server, and Ray's client says what it is.
    with connect(address) as connection, suppress(TimeoutError, ConnectionError):
        connection.sendall(_GRPC_GREETING)
        return connection.recv(16)
    return b""
