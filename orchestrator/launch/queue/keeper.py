"""The small process that waits for an entry's turn, starts its driver, and does so again after a
kill. Being the submitter's descendant, it passes on its limits, its cores and its secrets."""

import os
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.launch.queue.entries import (
    Entry,
    cards_for,
    locked_queue,
    obstacle,
    only_for_owner,
    revive_among,
)

_POLL_SECONDS = 0.5
# Far back in a long queue nothing is urgent.
_MOST_POLL_SECONDS = 30
# A driver that is killed so often, each time so soon, is its own cause.
_MOST_KILLS, _SOON_SECONDS = 5, 600


def keep(path: Path, lock: int) -> None:
    if entry := _await_turn(path):
        try:
            _drive(entry, lock)
        finally:
            entry.remove()


def _await_turn(path: Path) -> Entry | None:
    """None if it was taken out of the queue."""
    while True:
        with locked_queue() as entries:
            if (entry := next((e for e in entries if e.path == path), None)) is None:
                return None
            revive_among(entries)
            if obstacle(entry, entries) is None:
                entry.cards = cards_for(entry, entries)
                entry.save()
                return entry
        ahead = [e for e in entries if e.cards is None and e.number < entry.number]
        pause = min(_POLL_SECONDS * (len(ahead) + 1), _MOST_POLL_SECONDS)
        for _ in range(round(pause / _POLL_SECONDS)):
            if path.exists():
                time.sleep(_POLL_SECONDS)


def _drive(entry: Entry, lock: int) -> None:
    cards = {"CUDA_VISIBLE_DEVICES": ",".join(entry.cards)} if entry.cards else {}
    kills = 0
    with open(entry.log, "a", buffering=1, opener=only_for_owner) as log:
        while entry.path.exists():
            began = time.monotonic()
            try:
                status = subprocess.call(
                    entry.command,
                    stdout=log,
                    stderr=log,
                    cwd=entry.directory,
                    env=os.environ | cards | {"PYTHONUNBUFFERED": "1"},
                    pass_fds=[lock],
                )
            except OSError as error:
                print(f"error: the queue cannot start it: {error}", file=log)
                return
            if 0 <= status < 128:
                return
            kills = kills + 1 if time.monotonic() - began < _SOON_SECONDS else 1
            if kills >= _MOST_KILLS:
                print(f"error: it was killed {kills} times, and leaves the queue.", file=log)
                return
            print("It was killed, and goes on. `orchestrator stop` ends it for good.", file=log)


if __name__ == "__main__" and os.fork() == 0:
    keep(Path(sys.argv[1]), int(sys.argv[2]))
