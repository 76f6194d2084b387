"""What a lease's file says of the process that holds it."""

import errno
import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from orchestrator.store.paths import AnyPath
from orchestrator.store.records import FORMAT_VERSION, Part


class Holder(Part):
    format_version: int = FORMAT_VERSION
    seconds: float
    host: str = "an unknown host"
    pid: int = 0
    # Equal for processes that can see each other.
    machine: str | None = None
    started: str | None = None
    # It does not hold the lock yet. A number, so that the file keeps its length.
    waiting: int = 0
    # The file's time, by the storage's clock.
    renewed: float = 0

    @classmethod
    def this_process(cls, seconds: float) -> Self:
        pid, host = os.getpid(), socket.gethostname()
        return cls(seconds=seconds, host=host, pid=pid, machine=_machine(), started=_started(pid))

    @classmethod
    def of(cls, file: AnyPath, usual_seconds: float) -> Self | None:
        """None if the file has gone. One that is still being written counts as held."""
        try:
            # Reading comes first, since opening a file makes NFS refresh its cached time.
            content, renewed = file.read_bytes(), file.stat().st_mtime_ns / 1e9
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise
        with suppress(ValueError, TypeError):
            return cls.model_validate(json.loads(content) | {"renewed": renewed})
        return cls(seconds=usual_seconds, renewed=renewed)

    def encode(self) -> bytes:
        return self.model_dump_json(exclude={"renewed"}).encode() + b"\n"

    @property
    def is_here(self) -> bool:
        return self.machine is not None and self.machine == _machine()

    def is_over(self, now: float) -> bool:
        """A holder that died on this machine is not waited for."""
        died = self.is_here and _started(self.pid) != self.started
        return died or now > self.renewed + self.seconds

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


def _machine() -> str | None:
    """None where there is no /proc. Other users' processes may be hidden, so the user counts."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
        return f"{socket.gethostname()} {boot} {namespace} {os.getuid()}"
    return None


def _started(pid: int) -> str | None:
    """In ticks since the boot, which tells a process from a later one with its id."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else fields[18].decode()
    return None
