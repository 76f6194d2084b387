"""Sees to it that no process outlives the one that it works for, even if that one is killed.

This file also runs as a script, which takes the end of its standard input for its owner's end:

- `run TERMINAL LOG MESSAGES LIMIT PROGRAM ARGUMENTS...` runs a program on the terminal that is this
  script's standard error. It copies from the first descriptor, the terminal's other end, to the
  next two, so that the owner's death loses nothing. It talks to its owner in single bytes.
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
# From the owner: the log has room again.
GO_ON = b"+"
# To the owner: there is more to read; the log is full; the program has left processes behind.
# Digits are the number of an error that it has met.
WROTE, FULL, LEFT = b".", b"F", b"L"
# Begins a message of script/channel.py, which a line feed ends. It is kept out of the log.
_MESSAGE = b"\x1b_orchestrator "
_MAX_MESSAGE_BYTES = 1 << 20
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
        os.dup2(2, 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block SIGINT.
        os.execvp(words[0], words)
    except OSError as error:
        os.write(2, os.fsencode(f"{words[0]} cannot be run: {error.strerror}\n"))
    os._exit(127)


class Relay:
    """Each message is stored with the size that the log had when it came."""

    def __init__(self, terminal: int, log: int, messages: int) -> None:
        self.terminal, self._log, self._messages, self._rest = terminal, log, messages, b""

    def copy(self) -> bool:
        """Returns whether there was anything."""
        try:
            self.take(os.read(self.terminal, 1 << 16))
        except BlockingIOError:
            return False
        return True

    def take(self, data: bytes) -> None:
        data, self._rest = self._rest + data, b""
        while data:
            text, mark, rest = data.partition(_MESSAGE)
            message, end, data = rest.partition(b"\n")
            if not mark and (start := text.rfind(_MESSAGE[:1])) >= 0:
                if _MESSAGE.startswith(text[start:]):
                    text, self._rest = text[:start], text[start:]
            elif not end and len(message) < _MAX_MESSAGE_BYTES:
                self._rest = mark + message
            _write(self._log, text)
            if end:
                _write(self._messages, b"%d %s\n" % (self.size, message))

    @property
    def size(self) -> int:
        return os.fstat(self._log).st_size


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _tell(word: bytes) -> None:
    """An owner that is behind needs no further `WROTE`, and one that has died needs nothing."""
    os.set_blocking(1, word != WROTE)
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(1, word)


def _supervise(arguments: list[str]) -> int:
    *descriptors, limit = map(int, arguments[:4])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    relay, words = Relay(*descriptors), arguments[4:]
    os.set_blocking(relay.terminal, False)
    signals, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    program = _start(words)
    # Only Linux hands orphans over. Elsewhere the program's process group has to do.
    group = None if sys.platform == "linux" else program
    statuses: dict[int, int] = {}
    interrupted = is_full = has_left = False
    deadline = float("inf")
    while reap(statuses) and time.monotonic() < deadline:
        if program in statuses and not has_left:
            has_left = True
            _tell(LEFT)
        watched = [0, signals] if is_full else [0, signals, relay.terminal]
        ready = select.select(watched, [], [], 1 if interrupted else None)[0]
        if relay.terminal in ready and relay.copy():
            is_full = relay.size > limit
            _tell(FULL if is_full else WROTE)
        if 0 in ready:
            if not os.read(0, 1):
                break
            is_full = False
        if signals in ready and set(os.read(signals, 4096)) & set(_ENDING_SIGNALS):
            interrupted = True
            deadline = min(deadline, time.monotonic() + _INTERRUPTED_SECONDS)
            _signal_all(signal.SIGTERM, group)
    kill_all(statuses, group)
    while relay.copy():
        pass
    if interrupted:
        return INTERRUPTED
    status = statuses.get(program, -signal.SIGKILL)
    return status if status >= 0 else 128 - status


def _run(words: list[str]) -> int:
    """As two processes, since Ray kills a dying worker's children before they can act."""
    inner = os.fork()
    adopt_orphans()
    if not inner:
        try:
            return _supervise(words)
        except OSError as error:  # Such as a full disk under the log.
            _tell(b"%d" % (error.errno or 0))
            kill_all({})
            return INTERRUPTED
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
