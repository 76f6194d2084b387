"""The entries of the queue, and whose turn it is.

An entry's lock is held by its keeper and by its driver, so a free lock means that both are gone.
"""

import fcntl
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Self

from orchestrator.locations import cache_dir
from orchestrator.nvml import use_of


@dataclass
class Needs:
    """Of this machine. Work for a cluster needs nothing."""

    cpus: float = 0
    cards: int = 0
    # It can begin once so many of its cards have room.
    least_cards: int = 0
    # What its command could see of the machine.
    all_cpus: float = 0
    all_cards: list[str] = field(default_factory=list)
    # Of each of its cards. It is less than 1 for work that asks for a part of one.
    share: float = 1


@dataclass
class Entry:
    run: str
    needs: Needs
    # Empty for a command in a terminal, which waits for nobody but takes up room.
    command: list[str] = field(default_factory=list)
    directory: str = ""
    log: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    # Variables that hold secrets. Only the keeper's memory has their values.
    withheld: list[str] = field(default_factory=list)
    # None until it has started.
    cards: list[str] | None = None
    number: int = field(default_factory=time.time_ns)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            fields = json.loads(path.read_bytes())
            return cls(**fields | {"needs": Needs(**fields["needs"])})
        return None

    @property
    def path(self) -> Path:
        return queue_dir() / f"{self.number}-{self.run}.json"

    def save(self) -> None:
        aside = self.path.with_suffix(".new")
        with open(aside, "w", opener=only_for_owner) as file:
            json.dump(asdict(self), file)
            file.flush()
            if self.command:
                os.fsync(file.fileno())
        aside.replace(self.path)

    def remove(self) -> None:
        for suffix in (".json", ".lock"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    @property
    def is_held(self) -> bool:
        if lock := self.lock():
            lock.close()
        return lock is None

    def lock(self) -> IO[bytes] | None:
        """None if it is held."""
        file = self.path.with_suffix(".lock").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file


def only_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def queue_dir() -> Path:
    """Machines may share a home."""
    return cache_dir() / "queue" / socket.gethostname()


@contextmanager
def locked_queue() -> Iterator[list[Entry]]:
    """The entries, oldest first. Nobody else changes them during the block."""
    queue_dir().mkdir(0o700, parents=True, exist_ok=True)
    with (queue_dir() / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield list(filter(None, map(Entry.read, sorted(queue_dir().glob("*.json")))))


def add(entry: Entry, environment: dict[str, str]) -> None:
    """`environment` has the secrets too."""
    with locked_queue() as entries:
        for earlier in entries:
            if earlier.run == entry.run and earlier.command:
                earlier.remove()
        entry.save()
        _start_keeper(entry, environment)


def revive() -> None:
    """Gives a keeper to each entry that a kill or a reboot has left without one."""
    if any(queue_dir().glob("*.json")):
        with locked_queue() as entries:
            revive_among(entries)


def revive_among(entries: list[Entry]) -> None:
    for entry in entries.copy():
        if entry.command:
            secrets = {name: os.environ[name] for name in entry.withheld if name in os.environ}
            _start_keeper(entry, entry.environment | secrets)
        elif lock := entry.lock():
            with lock:
                entry.remove()
                entries.remove(entry)


def _start_keeper(entry: Entry, environment: dict[str, str]) -> None:
    """Unless it has one. It then waits for room again."""
    if (lock := entry.lock()) is None:
        return
    with lock:
        if entry.cards is not None:
            entry.cards = None
            entry.save()
        module = "orchestrator.launch.queue.keeper"
        try:
            # It forks and its first process ends, so it is nobody's child.
            subprocess.run(
                [entry.command[0], "-P", "-m", module, str(entry.path), str(lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=entry.directory if os.path.isdir(entry.directory) else os.sep,
                env=environment,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            if getattr(error, "returncode", 0) >= 0:  # Its installation is gone.
                entry.remove()
                with suppress(OSError), open(entry.log, "a", opener=only_for_owner) as log:
                    print(f"error: the queue cannot start it: {error}", file=log)


@contextmanager
def booked(run: str, needs: Needs) -> Iterator[str | None]:
    """Queued work leaves room for a command that was not queued. Yields what that overbooks."""
    lack = None
    # A cache that is full or read-only holds no queue either.
    with ExitStack() as stack:
        with suppress(OSError), locked_queue() as entries:
            is_booked = any(entry.run == run and entry.cards is not None for entry in entries)
            entry = Entry(run, needs)
            if needs.cpus and not is_booked and (lock := entry.lock()):
                stack.enter_context(lock)
                stack.callback(entry.remove)
                lack = _lack(entry, [other for other in entries if other.is_held])
                choice = [*cards_for(entry, entries), *_roomiest(needs.all_cards)]
                entry.cards = [*dict.fromkeys(choice)][: needs.cards]
                entry.save()
        yield lack


def obstacle(entry: Entry, entries: list[Entry]) -> str | None:
    """What a waiting entry waits for."""
    needs = entry.needs
    if not needs.cpus:
        return None
    if ahead := [e.run for e in entries if e.cards is None and e.number < entry.number]:
        return f"its turn, after {ahead[-1]}"
    if lack := _lack(entry, entries):
        return lack
    cards = _unbooked(entry, entries)
    full = [card for card in cards if (use := use_of(card)) and not use.has_room(use.used)]
    if len(cards) - len(full) < needs.least_cards:
        return f"memory on GPU {', '.join(full)}, which other programs hold"
    return None


def _lack(entry: Entry, entries: list[Entry]) -> str | None:
    needs = entry.needs
    running = [other for other in entries if other.cards is not None and other.needs.cpus]
    in_use = f"in use by {', '.join(other.run for other in running)}"
    if running and sum(other.needs.cpus for other in running) + needs.cpus > needs.all_cpus + 1e-9:
        return f"{needs.cpus:g} core(s), {in_use}"
    if len(_unbooked(entry, entries)) < needs.cards:
        return f"{needs.cards} GPU(s), {in_use}"
    return None


def cards_for(entry: Entry, entries: list[Entry]) -> list[str]:
    return _roomiest(_unbooked(entry, entries))[: entry.needs.cards]


def _unbooked(entry: Entry, entries: list[Entry]) -> list[str]:
    def taken(card: str) -> float:
        return sum(other.needs.share for other in entries if card in (other.cards or ()))

    return [card for card in entry.needs.all_cards if taken(card) + entry.needs.share < 1 + 1e-9]


def _roomiest(cards: list[str]) -> list[str]:
    return sorted(cards, key=lambda card: -use.free if (use := use_of(card)) else 0)
