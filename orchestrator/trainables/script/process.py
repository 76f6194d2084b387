"""A running command, as its worker sees it through the supervisor."""

import os
import select
import signal
import subprocess
import termios
import tty
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator import supervisor
from orchestrator.run import output
from orchestrator.trainables.script.transcript import Transcript


class ScriptProcess:
    """Its output goes to a terminal, since most languages hold back what they write to a pipe."""

    def __init__(
        self,
        words: list[str],
        directory: str,
        environment: dict[str, str],
        transcript: Transcript,
        channel: Path,
    ) -> None:
        """`channel` becomes a link to the terminal, which keeps messages and output in order."""
        self.status: int | None = None
        # Its program has ended, and other processes of its own have not.
        self.has_left_others = False
        self.log_is_full = False
        self._errno, self._frozen = b"", list[psutil.Process]()
        reader, terminal = os.openpty()
        try:
            tty.setraw(terminal)
            # Wide, so that nothing wraps a line that a pattern is to match.
            termios.tcsetwinsize(terminal, (50, 200))
            channel.symlink_to(os.ttyname(terminal))
            passed = (reader, transcript.log.fileno(), transcript.messages.fileno())
            settings = map(str, (*passed, output.MAX_LOG_BYTES))
            self._supervisor = subprocess.Popen(
                supervisor.command_line("run", *settings, *words),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=terminal,
                pass_fds=passed,
                bufsize=0,
                cwd=directory,
                env=environment,
                # Out of reach of Ctrl-C, after which a script may end as if it had finished.
                start_new_session=True,
            )
        finally:
            os.close(reader)
            os.close(terminal)

    def wait(self, seconds: float) -> None:
        """Until there is news. Once it has a status, all of its output has been stored."""
        news = self._supervisor.stdout
        assert news is not None
        if self.status is not None:
            return
        poll = select.poll()
        poll.register(news, select.POLLIN)
        if not poll.poll(1000 * seconds):
            return
        if words := news.read(1 << 16):
            self.log_is_full |= supervisor.FULL in words
            self.has_left_others |= supervisor.LEFT in words
            self._errno += words.lstrip(supervisor.WROTE + supervisor.FULL + supervisor.LEFT)
            return
        status = self._supervisor.wait()
        self.status = status if status >= 0 else supervisor.INTERRUPTED
        news.close()
        self.kill()
        if self._errno:
            raise OSError(int(self._errno), os.strerror(int(self._errno)))

    def go_on(self) -> None:
        self.log_is_full = False
        assert self._supervisor.stdin is not None
        with suppress(BrokenPipeError, ValueError):  # It has ended.
            self._supervisor.stdin.write(supervisor.GO_ON)

    def freeze(self) -> None:
        """So that none begins to write between a look at its files and a signal."""
        for process in self._processes():
            with suppress(psutil.Error):
                process.suspend()
                self._frozen.append(process)

    def thaw(self, ending: bool = False) -> None:
        """With `ending`, all of its processes get SIGTERM first."""
        for process in self._processes() if ending else ():
            with suppress(psutil.Error):
                process.terminate()
        while self._frozen:
            with suppress(psutil.Error):
                self._frozen.pop().resume()

    def kill(self) -> None:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()

    def files_being_written(self) -> set[str]:
        """Those that are only appended to are logs, which no signal can spoil."""
        paths = set[str]()
        for process in self._processes():
            # A process or one of its files may go meanwhile. Only Linux tells the mode.
            with suppress(psutil.Error, OSError):
                files = process.open_files()
                paths |= {f.path for f in files if getattr(f, "mode", "w") in ("w", "r+")}
        return paths

    def cpu_seconds(self) -> float:
        """Of the processes that still run."""
        seconds = 0.0
        for process in self._processes():
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    @property
    def ending(self) -> str:
        if self.status is not None and self.status - 128 in signal.valid_signals():
            number = self.status - 128
            memory = ", perhaps for want of memory" if number == signal.SIGKILL else ""
            return f"was ended by signal {number} ({signal.strsignal(number)}{memory})"
        return f"ended with status {self.status}"

    def _processes(self) -> list[psutil.Process]:
        """The first of the supervisor's descendants is its second half."""
        with suppress(psutil.Error):
            if self.status is None:
                return psutil.Process(self._supervisor.pid).children(recursive=True)[1:]
        return []
