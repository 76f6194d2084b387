"""Sees to it that no process outlives the one that it works for, even if that one is killed.

This file also runs as a script, which takes the end of its standard input for its owner's end:

- `run PROGRAM ARGUMENTS...` runs a program. A byte of input asks all of its processes to end.
- `group FOLDER` leads a process group, in which the owner starts processes however early it then
  dies. In the end it kills them, and removes their folder.

It starts once for each trial of a script. psutil would double those 12 ms, and so is imported only
when there are processes to find.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress

# The exit status when someone other than the owner, such as Slurm, asked the supervisor to end.
INTERRUPTED = 251
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# For what a program leaves behind, such as a `tee`, to end by itself.
_LINGER_SECONDS = 1.0
_INTERRUPTED_SECONDS = 30
# A process that cannot be killed, say on a dead network mount, is then given up.
_KILLING_SECONDS = 10
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def command_line(mode: str, *arguments: str) -> list[str]:
    """Python starts isolated, since the folder and the environment may be those of a script."""
    import psutil

    libraries = os.path.dirname(psutil.__path__[0])
    return [sys.executable, "-I", "-S", __file__, libraries, mode, *arguments]


def adopt_orphans() -> None:
    """They become children of this process, even those that left for a session of their own."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def reap(statuses: dict[int, int]) -> bool:
    """Notes the exit status of each child that has ended. Returns whether any is still running."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def kill_all(statuses: dict[int, int], group: int | None = None) -> None:
    """Kills and reaps this process's descendants, and the other members of a process group."""
    deadline = time.monotonic() + _KILLING_SECONDS
    while (reap(statuses) or group) and time.monotonic() < deadline:
        if not _signal_all(signal.SIGKILL, group):
            return
        time.sleep(0.002)


def _signal_all(number: int, group: int | None) -> bool:
    """Returns whether it reached any process."""
    import psutil

    found, reached = psutil.Process().children(recursive=True), False
    for pid in psutil.pids() if group else ():
        with suppress(psutil.Error, OSError):
            if pid != os.getpid() and os.getpgid(pid) == group:
                member = psutil.Process(pid)
                if member not in found and member.status() != psutil.STATUS_ZOMBIE:
                    found.append(member)
    for process in found:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached = True
    return reached


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _start(words: list[str]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block SIGINT.
        os.execvp(words[0], words)
    except OSError as error:
        os.write(2, os.fsencode(f"{words[0]} cannot be run: {error.strerror}\n"))
    os._exit(127)


def _supervise(words: list[str]) -> int:
    signals, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    program = _start(words)
    # Only Linux hands orphans over. Elsewhere the program's process group has to do.
    group = None if sys.platform == "linux" else program
    statuses: dict[int, int] = {}
    asked = interrupted = False
    deadline = None
    while reap(statuses):
        if program in statuses and not asked:
            deadline = deadline or time.monotonic() + _LINGER_SECONDS
        timeout = deadline and max(deadline - time.monotonic(), 0)
        ready = select.select([0, signals], [], [], timeout)[0]
        if not ready or (0 in ready and not os.read(0, 1)):
            break
        if 0 in ready:
            asked = True
            _signal_all(signal.SIGTERM, group)
        if signals in ready and set(os.read(signals, 4096)) & set(_ENDING_SIGNALS):
            interrupted = True
            deadline = deadline or time.monotonic() + _INTERRUPTED_SECONDS
            _signal_all(signal.SIGTERM, group)
    kill_all(statuses, group)
    if interrupted:
        return INTERRUPTED
    status = statuses.get(program, -signal.SIGKILL)
    return status if status >= 0 else 128 - status


def _run(words: list[str]) -> int:
    """As two processes, since Ray kills a dying worker's children before they can act."""
    inner = os.fork()
    adopt_orphans()
    if not inner:
        return _supervise(words)
    status = os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1])
    kill_all({})
    return status if status >= 0 else INTERRUPTED


def _lead_group(folder: str) -> int:
    import shutil

    sys.stdin.read()
    kill_all({}, os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    return 0


def _main(libraries: str, mode: str, *arguments: str) -> int:
    sys.path.append(libraries)
    for number in _ENDING_SIGNALS:  # Slurm and systemd signal every process of a job at once.
        signal.signal(number, lambda *_: None)
    return _run(list(arguments)) if mode == "run" else _lead_group(*arguments)


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))
