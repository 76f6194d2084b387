"""Processes that run functions on request. Each is a fork of another, and starts in milliseconds.

A process that has used CUDA, OpenMP or Ray cannot be forked. So the first is a fresh Python, or is
split off the caller before that.
Every one ends, with all that it has started, when its connection closes.

`multiprocessing`'s fork server cannot take its place. That one preloads only a fixed list of
modules (`preload` says what that costs), and runs the caller's main script again in each process.
"""

import atexit
import gc
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from types import FrameType, ModuleType
from typing import Any, NoReturn, Self, TypeVar

from orchestrator import supervisor
from orchestrator.launch import interpreter

ResultT = TypeVar("ResultT")

_STANDARD_STREAMS = (0, 1, 2)
# In a served process: its end of the connection, and whether a function is running.
_connection: Connection
_is_working = False


class Died(Exception):
    """The process ended before it answered."""


class ForkServer:
    def __init__(self, connection: Connection, pid: int, reap: Callable[[float], int]) -> None:
        self._connection, self._pid, self._reap = connection, pid, reap
        self._status: int | None = None
        self.is_idle = True

    @classmethod
    def spawn(cls) -> Self:
        ours, theirs = Pipe()
        with theirs:
            # -P: a file of the user's named like a library must not be imported in its place.
            code = f"import {__name__} as server; server._serve({theirs.fileno()})"
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # It outlives a kill of the caller's group, and ends what had left that group.
                process_group=0,
            )
        return cls(ours, child.pid, lambda seconds: child.kill() or child.wait())  # type: ignore[func-returns-value]

    @classmethod
    def split(cls) -> Self:
        """As `spawn`, with all that this process has imported. It must have only one thread."""
        ours, theirs = Pipe()
        with theirs:
            gc.freeze()
            sys.stdout.flush()
            if not (pid := os.fork()):
                try:
                    _start_afresh(theirs.fileno())
                finally:  # An early Ctrl-C must not unwind the caller's work a second time.
                    os._exit(1)

        def reap(seconds: float) -> int:
            os.kill(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        return cls(ours, pid, reap)

    def fork(self) -> "ForkServer":
        """The copy reads and prints where the caller does, and is in its process group."""
        ours, theirs = Pipe()
        with theirs:
            pid = self.call(_fork, os.getpgrp(), descriptors=(theirs.fileno(), *_STANDARD_STREAMS))
        return ForkServer(ours, pid, lambda seconds: self.call(_reap, pid, seconds))

    def call(
        self,
        function: Callable[..., ResultT],
        *arguments: Any,
        deadline: float = math.inf,
        descriptors: tuple[int, ...] = (),
    ) -> ResultT:
        """Raises TimeoutError at the `deadline`, after which the process can only be ended."""
        self.post(function, *arguments, descriptors=descriptors)
        try:
            while not self._connection.poll(min(max(deadline - time.monotonic(), 0), 3600)):
                if time.monotonic() >= deadline:
                    raise TimeoutError
            result: ResultT = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Died from None
        self.is_idle = True
        return result

    def post(
        self, function: Callable[..., Any], *arguments: Any, descriptors: tuple[int, ...] = ()
    ) -> None:
        """A call whose answer is not waited for, after which the process can only be ended."""
        self.is_idle = False
        try:
            self._connection.send((function, arguments))
            for descriptor in descriptors:
                send_handle(self._connection, descriptor, self._pid)
        except ConnectionError:
            raise Died from None

    def end(self, seconds: float) -> int:
        """Gives it that long to unwind. Returns its exit status, or minus the signal's number."""
        if self._status is None:
            self._status = -signal.SIGKILL
            self._connection.close()
            if not self.is_idle:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGTERM)
            with suppress(Died):  # Its parent is gone, and took it along.
                self._status = self._reap(seconds)
        return self._status


def own_connection() -> Connection:
    """In a served process. While a function runs, it has something to read only once it closes."""
    return _connection


def _start_afresh(descriptor: int) -> NoReturn:
    """Lets go of the caller's files, locks and pipes, its command line and its first folder."""
    os.setpgid(0, 0)
    interpreter.disown_finalisers()
    interpreter.is_the_command = False
    sys.argv, sys.modules["__main__"] = ["-c"], ModuleType("__main__")
    # Closing them would free their numbers, which objects of the caller's still hold.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/dev/fd"))) - {2, descriptor, nothing}:
        os.dup2(nothing, number, inheritable=number in _STANDARD_STREAMS)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if not sys.flags.safe_path:
        del sys.path[0]
    _serve(descriptor)


def _serve(descriptor: int) -> NoReturn:
    global _connection, _is_working
    os.set_inheritable(descriptor, False)
    _connection, _is_working = Connection(descriptor), False
    interpreter.collect_seldom()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _on_signal)
    try:
        while _connection.poll(None):
            try:
                function, arguments = _connection.recv()
            except (EOFError, ConnectionError):
                break
            _is_working = function not in (_fork, _reap)
            result = function(*arguments)
            _is_working = False
            with suppress(ConnectionError):  # The next turn finds it closed.
                _connection.send(result)
    except KeyboardInterrupt:
        _leave(-signal.SIGTERM)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _leave(1)
    _leave(0)


def _on_signal(number: int, frame: FrameType | None) -> None:
    """A terminal and Slurm signal every process at once. An idle one waits for its caller."""
    global _is_working
    if _is_working:
        _is_working = False
        raise KeyboardInterrupt


def _leave(status: int) -> NoReturn:
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        supervisor.kill_all({})
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)


def _fork(group: int) -> int:
    own, *streams = (recv_handle(_connection) for _ in range(1 + len(_STANDARD_STREAMS)))
    supervisor.adopt_orphans()
    sys.stdout.flush()
    gc.freeze()  # Or else the copy's collector would touch, and so copy, every page.
    if not (pid := os.fork()):
        os.setpgid(0, group)
        for stream, number in zip(streams, _STANDARD_STREAMS, strict=True):
            os.dup2(stream, number)
    for descriptor in streams:
        os.close(descriptor)
    if pid:
        os.close(own)
        return pid
    atexit._clear()  # They would remove files that later copies need.
    interpreter.disown_finalisers()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _serve(own)


def _reap(pid: int, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    statuses: dict[int, int] = {}
    while supervisor.reap(statuses) and pid not in statuses and time.monotonic() < deadline:
        time.sleep(0.001)
    supervisor.kill_all(statuses)
    return statuses.get(pid, -signal.SIGKILL)


def _close_connection() -> None:
    """A copy that kept it, such as a DataLoader's worker, would hide this process's death."""
    if "_connection" in globals():
        _connection.close()


os.register_at_fork(after_in_child=_close_connection)
