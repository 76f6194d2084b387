"""Locks for storage that several machines share. A holder renews its lease, or it expires.

A contender writes a file of its own and then lists the folder, so of two at least one sees the
other. That needs no atomic operation, only a listing that shows finished writes.

filelock's `SoftFileLease` cannot serve S3, and was tried for folders. It waits out a whole lease
even for a holder that died long ago, raises if two machines set different lengths, and told a
woken holder of its loss only a third of a lease later.
"""

import errno
import json
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from orchestrator.errors import BadInput, Locked, StorageError
from orchestrator.store.files import guarded, write_unfenced
from orchestrator.store.outages import impatient
from orchestrator.store.paths import AnyPath
from orchestrator.store.records import Part

_DEFAULT_SECONDS = 30.0
# S3 gives times in whole seconds.
_CLOCK_STEP = 1.0
# Long enough for the loser of a tie to withdraw.
_LEAST_WAIT = 2.0
_TRIES = 10


def lease_seconds() -> float:
    given = os.environ.get("ORCHESTRATOR_LEASE_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 1 <= float(given) <= 86_400:
            return float(given)
    raise BadInput(f"ORCHESTRATOR_LEASE_SECONDS: should be from 1 to 86400, found '{given}'.")


@contextmanager
def leased(
    lock: AnyPath, refusal: str, wait_seconds: float, notify: Callable[[str], None]
) -> Iterator[None]:
    """Waits for a dead holder's lease to expire, but only `wait_seconds` for a live one."""
    lease = _Lease(lock)
    try:
        lease.acquire(refusal, max(wait_seconds, _LEAST_WAIT), notify)
        threading.Thread(target=lease.keep_renewing, name="lease", daemon=True).start()
        with guarded(lock.parent, lease.require):
            yield
    finally:
        lease.release()


def is_leased(lock: AnyPath) -> bool:
    """By this machine's clock, since a reader may have no right to write."""
    now = time.time() - _CLOCK_STEP
    return any(not (holder.waiting or holder.is_over(now)) for holder in _holders(lock).values())


class _Holder(Part):
    """What a lease's file says of the process that holds it."""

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
    def of(cls, file: AnyPath) -> Self | None:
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
        return cls(seconds=lease_seconds(), renewed=renewed)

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


def _holders(lock: AnyPath) -> dict[AnyPath, _Holder]:
    found = {file: _Holder.of(file) for file in lock.parent.glob(f"{lock.name}-*")}
    return {file: holder for file, holder in found.items() if holder}


class _Lease:
    def __init__(self, lock: AnyPath) -> None:
        self._lock, self._seconds = lock, lease_seconds()
        # Names sort by age, and the oldest contender wins a tie.
        self._file = lock.parent / f"{lock.name}-{time.time_ns():016x}{secrets.token_hex(4)}"
        self._holder = _Holder(
            seconds=self._seconds,
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=_machine(),
            started=_started(os.getpid()),
        )
        self._renewed = _Moment()
        self._busy, self._released, self._lost = threading.Lock(), threading.Event(), False

    def acquire(self, refusal: str, wait_seconds: float, notify: Callable[[str], None]) -> None:
        began, first_seen, told = time.monotonic(), dict[AnyPath, float](), False
        while rivals := self._contend():
            self._holder = self._holder.model_copy(update={"waiting": 1})
            holders = {file: rival for file, rival in rivals.items() if not rival.waiting}
            if holders and time.monotonic() - began > wait_seconds:
                for file, rival in holders.items():
                    if rival.is_here or rival.renewed > first_seen.get(file, rival.renewed):
                        raise Locked(f"{refusal} ({rival} holds it.)")
                if not told:
                    told, rival = True, next(iter(holders.values()))
                    notify(f"Waiting up to {rival.seconds:g} s for the lease of {rival} to expire.")
            first_seen = {file: rival.renewed for file, rival in holders.items()} | first_seen
            if min(map(str, rivals)) < str(self._file):
                self._file.unlink(missing_ok=True)
            _pause()
        if self._holder.waiting:
            self._holder = self._holder.model_copy(update={"waiting": 0})
            self._renew()
            self.require()

    def _contend(self) -> dict[AnyPath, _Holder]:
        """Returns who else has a lease, once those that are over are removed."""
        for _ in range(_TRIES):
            self._renewed = _Moment()
            write_unfenced(self._file, self._holder.encode(), create=True)
            holders = _holders(self._lock)
            if own := holders.pop(self._file, None):
                # Both times are the storage's, so the machines' clocks need not agree.
                now = own.renewed - _CLOCK_STEP
                if not (over := [file for file, other in holders.items() if other.is_over(now)]):
                    return holders
                for file in over:
                    file.unlink(missing_ok=True)
        raise StorageError(f"{self._lock.parent} cannot be locked: its listing lags behind writes.")

    def keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / 6) and not self._lost:
            # An outage. If it lasts, `require` meets it before the next write, and raises.
            with suppress(OSError), impatient():
                self._renew()

    def require(self) -> None:
        """Called before each write, which must have time to land within the lease."""
        if self._may_have_lapsed():
            self._renew()
        if self._lost:
            raise Locked(
                f"Another process has taken over {self._lock.parent}: this one's lease expired "
                f"while it was stopped or cut off for over {self._seconds:g} s."
            )

    def release(self) -> None:
        self._released.set()
        # An outage must not hold up the exit. The lease then expires by itself.
        if self._busy.acquire(timeout=_LEAST_WAIT):
            with suppress(OSError), impatient():
                self._file.unlink(missing_ok=True)
            self._busy.release()

    def _may_have_lapsed(self) -> bool:
        return self._renewed.age() > self._seconds / 2

    def _renew(self) -> None:
        with self._busy:
            if self._lost or self._released.is_set():
                return
            now = _Moment()
            try:
                write_unfenced(self._file, self._holder.encode(), create=False)
                self._lost = self._may_have_lapsed() and not self._outlasts_contenders()
            except FileNotFoundError:
                self._lost = True
            if self._lost:
                self._file.unlink(missing_ok=True)
            else:
                self._renewed = now

    def _outlasts_contenders(self) -> bool:
        """One may have found this lease expired just before its renewal, and will remove it."""
        for _ in range(_TRIES):
            holders = _holders(self._lock)
            if (own := holders.pop(self._file, None)) is None:
                break
            if all(other.is_over(own.renewed - _CLOCK_STEP) for other in holders.values()):
                return True
            _pause()
        return False


def _pause() -> None:
    # The global generator is the user's, and seeded.
    time.sleep(random.SystemRandom().uniform(0.2, 0.6))


class _Moment:
    """The monotonic clock stands still while a machine sleeps, and the other can be set back."""

    def __init__(self) -> None:
        self._monotonic, self._wall = time.monotonic(), time.time()

    def age(self) -> float:
        return max(time.monotonic() - self._monotonic, time.time() - self._wall)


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
