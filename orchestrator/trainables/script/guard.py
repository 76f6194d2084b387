"""Runs a command, and sees to it that none of its processes outlives the trial.

This file runs as a script: `guard.py PROGRAM ARGUMENTS...`. A byte on its standard input asks the
command to end. The end of that input, which also comes when the worker is killed, ends it by
force. The guard is two processes, since Ray kills a dying worker's children before they can act.
Orphans become the guard's children, so it also finds those that left for a session of their own.

It starts once for each trial, and so imports little.
"""

import ctypes
import os
import select
import signal
import sys
import time

# The exit status when someone other than the worker, such as Slurm, asked the guard to end.
INTERRUPTED = 251
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# For what the command leaves behind, such as a `tee`, to end by itself.
_LINGER_SECONDS = 1.0
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):  # It has just ended.
            continue
        children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.get(pid, ())
    return found[1:]


def _signal_all(number: int, group: int | None) -> None:
    """Without /proc, only the command's process group is known."""
    for pid in _descendants() or ([-group] if group else []):
        try:  # noqa: SIM105  (contextlib takes longer to import than this does to run)
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def _reap(statuses: dict[int, int]) -> bool:
    """Returns whether any child is still running."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    except ChildProcessError:
        return False
    return True


def _kill_all(statuses: dict[int, int], group: int | None) -> None:
    # One that cannot be killed, say on a dead network mount, is given up.
    deadline = time.monotonic() + 10
    while _reap(statuses) and time.monotonic() < deadline:
        _signal_all(signal.SIGKILL, group)
        time.sleep(0.002)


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
    command = _start(words)
    statuses: dict[int, int] = {}
    asked = interrupted = False
    deadline = None
    while _reap(statuses):
        if command in statuses and not asked:
            deadline = deadline or time.monotonic() + _LINGER_SECONDS
        timeout = deadline and max(deadline - time.monotonic(), 0)
        ready = select.select([0, signals], [], [], timeout)[0]
        if not ready or (0 in ready and not os.read(0, 1)):
            break
        if 0 in ready:
            asked = True
            _signal_all(signal.SIGTERM, command)
        if signals in ready and set(os.read(signals, 4096)) & set(_ENDING_SIGNALS):
            interrupted = True
            deadline = deadline or time.monotonic() + 30 * _LINGER_SECONDS
            _signal_all(signal.SIGTERM, command)
    _kill_all(statuses, command)
    return INTERRUPTED if interrupted else statuses.get(command, 128 + signal.SIGKILL)


def main(words: list[str]) -> int:
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
    inner = os.fork()
    _prctl(_SET_CHILD_SUBREAPER, 1)
    if not inner:
        return _supervise(words)
    code = os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1])
    _kill_all({}, None)
    return code if code >= 0 else INTERRUPTED


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
