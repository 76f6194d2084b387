"""The mark that `--queue` leaves in a folder, until the command has ended well."""

import os
import socket

from orchestrator.store.records import Record

# What a queued command has printed.
COMMAND_LOG = "command.log"


class Queued(Record):
    FILE = "queued.json"
    IF_LOST = "It has left the queue. `resume --queue` puts it back."

    # Who has the queue, and its file for the entry.
    host: str
    entry: str
    # Why the command ended early, and its exit status.
    error: str | None = None
    exit_status: int | None = None

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_pending(self) -> bool:
        """A queue that cannot be seen from here is taken to have it still."""
        if self.exit_status is None and self.is_here:
            try:
                os.stat(self.entry)
            except OSError as error:
                return isinstance(error, PermissionError)
        return self.exit_status is None
