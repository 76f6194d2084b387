"""The process of which a private Ray's workers are forks, so that none of them imports anything.

It is itself a fork of the driver where that is still safe, so PyTorch and Ray are imported, and
held in memory, once on a machine. Ray asks it for a worker by starting `stub.py`.
"""

import gc
import importlib
import marshal
import os
import resource
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn

from orchestrator.cards import hide_cards
from orchestrator.launch import forkserver, interpreter, stub
from orchestrator.launch.forkserver import Died, ForkServer
from orchestrator.launch.isolation import preloader
from orchestrator.launch.preload import obey_thread_variable
from orchestrator.trainables import trainable_of
from orchestrator.trees import ABSENT, Tree, lookup
from orchestrator.usercode.bundle import users_targets
from orchestrator.usercode.importing import active_code
from orchestrator.usercode.settings import set_environment

# Elsewhere, system libraries that PyTorch loads do not survive a fork.
CAN_FORK = sys.platform == "linux"
_WAITING_STUBS = 1024


class Template:
    def __init__(self, config: Tree, of_driver: bool) -> None:
        if of_driver:
            _import_libraries(config)
        # Forks would keep a debugger's breakpoints, and lack the streams that the driver lacks.
        is_plain = not sys.gettrace() and all((sys.stdin, sys.stdout, sys.stderr))
        is_safe = of_driver and is_plain and threading.active_count() == 1
        self._process = ForkServer.split() if is_safe else ForkServer.spawn()
        self._config = config

    def listen(self, folder: str) -> list[str]:
        """Returns the words that go between `python` and a script. Only we may enter `folder`."""
        with socket.socket(socket.AF_UNIX) as listener, suppress(Died):
            listener.bind(address := f"{folder}/forks")
            listener.listen(_WAITING_STUBS)
            self._process.post(_serve, self._config, descriptors=(listener.fileno(),))
        return ["-I", "-S", stub.__file__, address]

    def end(self) -> None:
        self._process.end(0)


# Within `made_early`: None, until `foresee` puts a template in its place.
_early: list[Template | None] = []


@contextmanager
def made_early() -> Iterator[None]:
    """For a command that trains."""
    _early.append(None)
    try:
        yield
    finally:
        if _early and (unused := _early.pop()):
            unused.end()


def foresee(config: Tree) -> None:
    """Prepares the command's process, before it loads data, starts CUDA or runs the user's code.

    The config need not be valid yet. A wrong guess costs only time.
    """
    if not interpreter.is_the_command:  # A program that called us goes on, with its cards.
        return
    launcher, address = config.get("launcher"), lookup(config, "cluster.address")
    if launcher == "local" and lookup(config, "resources.gpus") == 0:
        hide_cards()
    address = os.environ.get("RAY_ADDRESS") if address in (None, ABSENT) else address
    if _early == [None] and launcher == "ray" and address in (None, "", "local") and CAN_FORK:
        _early[0] = Template(config, of_driver=not active_code())


def template_for(config: Tree) -> Template | None:
    """The caller ends it."""
    early = _early.pop() if _early else None
    return early or (Template(config, of_driver=False) if CAN_FORK else None)


def _import_libraries(config: Tree) -> None:
    importlib.import_module("orchestrator.launch.tune")
    with suppress(Exception):  # The check or the trial meets it again, and reports it.
        trainable_of(config).import_libraries(config)


# What follows runs in the template, and then in its forks.


def _serve(config: Tree) -> None:
    """Until the driver has gone. Once it returns, stubs start their scripts themselves."""
    with socket.socket(fileno=recv_handle(forkserver.own_connection())) as listener:
        _import_libraries(config)
        from orchestrator.launch.ray_private import set_title

        set_title("orchestrator: template")
        # Slurm signals every process at once, and the workers need their time to save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()
        if not _forks_can_use_cuda():
            return
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while wait([listener, forkserver.own_connection()]) == [listener]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    listener.close()
                    _become(connection, isolates=bool(users_targets(config)))


def _forks_can_use_cuda() -> bool:
    """They cannot if a library has started CUDA as it was imported."""
    if (torch := sys.modules.get("torch")) is None or not torch.backends.cuda.is_built():
        return True
    if not (probe := os.fork()):
        try:
            if torch.cuda.device_count():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(probe, 0)[1] == 0


def _become(connection: socket.socket, isolates: bool) -> NoReturn:
    """Runs the stub's script as if the stub had."""
    status = 1
    try:
        try:
            script = _take_place_of_stub(connection)
        except (OSError, EOFError):  # The stub is dead, or will now run the script itself.
            os._exit(1)
        from orchestrator.launch.ray_private import on_thread_limit, renew_settings

        _seed_afresh()
        if isolates and script.name == "default_worker.py":
            preloader.keep_a_fork()  # Now, while this process has no threads.
        renew_settings()
        on_thread_limit(obey_thread_variable)
        runpy.run_path(str(script), run_name="__main__")
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        interpreter.exit_quickly(status)


def _seed_afresh() -> None:
    """Or else all forks would draw the same numbers. Python's own generator sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _take_place_of_stub(connection: socket.socket) -> Path:
    interpreter.disown_finalisers()
    streams = socket.recv_fds(connection, 1, len(stub.STREAMS))[1]
    with connection.makefile("rb") as request:
        sys.argv, variables, directory, pid, blocked, open_files = marshal.load(request)
    for stream, number in zip(streams, stub.STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.setpgid(0, os.getpgid(pid))
    # Ray raises it as it starts, and a DataLoader takes a file for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    os.chdir(directory)
    set_environment(variables)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):  # Ray has the kernel kill its workers first when memory runs out.
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())
    script = Path(sys.argv[0])
    sys.path.insert(0, str(script.parent))
    os.register_at_fork(after_in_child=connection.close)
    connection.sendall(b".")
    return script
