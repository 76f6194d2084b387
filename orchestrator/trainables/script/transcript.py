"""What one start of a script has written: its part of output.log, and the messages in between.

The reports are read from these files and from nowhere else, live or after a kill.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orchestrator.run.output import OutputLog
from orchestrator.store.files import open_log, remove_file
from orchestrator.store.runs import RunFolder
from orchestrator.trees import Tree

# Each line has the log's size at that moment, and a message. It goes once all is recorded.
MESSAGES_FILE = "messages.log"
_PIECE_BYTES = 1 << 16


class Transcript:
    def __init__(self, folder: RunFolder) -> None:
        self.log, self._path = OutputLog(folder), folder.path / MESSAGES_FILE
        self.messages, self._store = open_log(self._path)
        # How far the log and the messages have been read. The first message says where it begins.
        self._position: int | None = None
        self._read = 0

    @property
    def _size(self) -> int:
        return os.fstat(self.log.fileno()).st_size

    def begin(self, **facts: Any) -> None:
        self.messages.truncate(0)
        self._position, self._read = None, 0
        self.note("start", **facts)

    def note(self, kind: str, **facts: Any) -> None:
        """The worker's own message. It orders nothing, so it has no place in the log."""
        place = self._size if kind == "start" else 0
        self.messages.write(f"{place} {json.dumps({'kind': kind, **facts})}\n".encode())

    def unread(self) -> Iterator[bytes | Tree]:
        # The size first: every message that came before it has then been stored.
        size, descriptor = self._size, self.messages.fileno()
        lines = os.pread(descriptor, os.fstat(descriptor).st_size - self._read, self._read)
        for line in lines.split(b"\n")[:-1]:
            place, _, text = line.partition(b" ")
            with suppress(ValueError):  # A crash has cut it short.
                if self._position is None:
                    self._position = int(place)
                yield from self._output_until(int(place))
                self._read += len(line) + 1
                yield json.loads(text)
        yield from self._output_until(size)

    def trim(self) -> None:
        """Keeps the log within its limit. All must have been read, and nobody may be writing."""
        before = self._size
        self.log.notice_appended()
        if self._size != before:
            self._position = self._size
            self.note("cut")

    def store(self) -> None:
        if self.log.store():
            self._store()

    def close(self, is_recorded: bool) -> None:
        with self.messages:
            self.log.close()
            if is_recorded:
                remove_file(self._path)
            else:
                self._store()

    def _output_until(self, end: int) -> Iterator[bytes]:
        while self._position is not None and self._position < end:
            size = min(end - self._position, _PIECE_BYTES)
            if not (data := os.pread(self.log.fileno(), size, self._position)):
                return
            self._position += len(data)
            yield data
