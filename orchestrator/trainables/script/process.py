"""A running command: its supervisor, and a thread that reads whatever it writes."""

import errno
import os
import selectors
import signal
import subprocess
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator import supervisor

# Between SIGTERM and SIGKILL.
_GRACE_SECONDS = 3


class ScriptProcess:
    """Its output goes to a terminal, since most languages hold back what they write to a pipe.

    The thread never waits for the driver, so the command never waits for its output to be read.
    """

    def __init__(
        self,
        words: list[str],
        directory: str,
        environment: dict[str, str],
        channel: Path,
        on_output: Callable[[bytes], None],
        on_message: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        """`channel` becomes a named pipe for messages. The thread calls the three functions."""
        self.status: int | None = None
        self.error: Exception | None = None
        self._on_end = on_end
        os.mkfifo(channel)
        # Open for writing too, or else it would seem to end after each message.
        messages = os.open(channel, os.O_RDWR | os.O_NONBLOCK)
        output, terminal = os.openpty()
        self._readers = {messages: on_message, output: on_output}
        try:
            tty.setraw(terminal)
            # Wide, so that nothing wraps a line that a pattern is to match.
            termios.tcsetwinsize(terminal, (50, 200))
            os.set_blocking(output, False)
            self._supervisor = subprocess.Popen(
                supervisor.command_line("run", *words),
                stdin=subprocess.PIPE,
                stdout=terminal,
                stderr=terminal,
                bufsize=0,
                cwd=directory,
                env=environment,
                # Out of reach of Ctrl-C, after which a script may end as if it had finished.
                start_new_session=True,
            )
        except BaseException:
            self._close_readers()
            raise
        finally:
            os.close(terminal)
        self._thread = threading.Thread(target=self._read, args=[output], daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Asks every process of the command to end, and soon makes them."""
        assert self._supervisor.stdin is not None
        try:
            with suppress(BrokenPipeError, ValueError):  # It has ended.
                self._supervisor.stdin.write(b"!")
            self._thread.join(_GRACE_SECONDS)
        finally:
            self._supervisor.stdin.close()
        self._thread.join()

    @property
    def ending(self) -> str:
        if self.status is not None and self.status - 128 in signal.valid_signals():
            number = self.status - 128
            memory = ", perhaps for want of memory" if number == signal.SIGKILL else ""
            return f"was ended by signal {number} ({signal.strsignal(number)}{memory})"
        return f"ended with status {self.status}"

    def _read(self, output: int) -> None:
        assert self._supervisor.stdin is not None
        try:
            with selectors.DefaultSelector() as selector:
                for descriptor in self._readers:
                    selector.register(descriptor, selectors.EVENT_READ)
                # The supervisor holds the terminal until everything below it has ended.
                while output in selector.get_map() and self._supervisor.poll() is None:
                    for key, _ in selector.select(0.2):
                        if self._relay(key.fd) == b"":
                            selector.unregister(key.fd)
            for descriptor in self._readers:
                while self._relay(descriptor):
                    pass
        except Exception as error:  # The worker raises it.
            self.error = error
            self._supervisor.stdin.close()
        finally:
            self._close_readers()
            status = self._supervisor.wait()
            self.status = status if status >= 0 else supervisor.INTERRUPTED
            self._on_end()

    def _relay(self, descriptor: int) -> bytes | None:
        """Returns None if nothing is there yet, and no bytes if nothing more will come."""
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a terminal ends.
                raise
            return b""
        self._readers[descriptor](data)
        return data

    def _close_readers(self) -> None:
        for descriptor in self._readers:
            os.close(descriptor)
