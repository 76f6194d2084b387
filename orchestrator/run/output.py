"""A trial's output.log, and what of it the driver is still to show."""

import codecs
import os
import re
import threading
import time

from orchestrator.store.files import open_log
from orchestrator.store.runs import LOG_FILE, RunFolder

MAX_LOG_BYTES = 256 << 20
# Of a log that has reached its limit, and for a look at its start and its end.
_END_BYTES = 1 << 20
_MOST_UNSHOWN_BYTES = 1 << 20
_UPLOAD_SECONDS = 30
# All but the tab and the line feed.
CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0b-\x1f\x7f]")
# Colours, moves of the cursor and titles.
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")


def plain(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


class OutputLog:
    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / LOG_FILE
        self._file, self._store = open_log(self.path)
        self._size = self._start = os.fstat(self._file.fileno()).st_size
        self._unshown, self._lock = bytearray(), threading.Lock()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._uploaded = time.monotonic()

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._size + len(data) > MAX_LOG_BYTES:
                self._drop_middle()
            rest = data
            while rest:
                rest = rest[self._file.write(rest) :]
            self._size += len(data)
            self._keep_unshown(data)

    def fileno(self) -> int:
        return self._file.fileno()

    def notice_appended(self) -> None:
        """Takes in what has been written straight to the descriptor."""
        with self._lock:
            size = os.fstat(self.fileno()).st_size
            start = max(self._size, size - _MOST_UNSHOWN_BYTES)
            self._keep_unshown(self._read(start, max(size - start, 0)))
            self._size = size
            if size > MAX_LOG_BYTES:
                self._drop_middle()

    def unshown(self) -> str:
        """What has come since the last call. Of a flood, only the end."""
        with self._lock:
            data, self._unshown = self._unshown, bytearray()
        return self._decoder.decode(data)

    def lines(self) -> list[str]:
        """The first and last that were written through this object, fit to be quoted."""
        end = max(self._size - _END_BYTES, self._start)
        data = self._read(self._start, min(_END_BYTES, end - self._start)) + self._read(end)
        lines = re.split("[\r\n]+", plain(data.decode(errors="replace")))
        return [CONTROL_CHARACTERS.sub("?", line[:300]) for line in lines if line.strip()]

    def store(self, now: bool = False) -> bool:
        if is_due := now or time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._store()
            self._uploaded = time.monotonic()
        return is_due

    def close(self) -> None:
        with self._file:
            self.store(now=True)

    def _keep_unshown(self, data: bytes) -> None:
        self._unshown += data
        del self._unshown[:-_MOST_UNSHOWN_BYTES]

    def _read(self, offset: int, size: int = _END_BYTES) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _drop_middle(self) -> None:
        end, kept = self._read(max(self._size - _END_BYTES, 0)), MAX_LOG_BYTES // 2
        self._file.truncate(kept)
        note = f"\n[A log keeps at most {MAX_LOG_BYTES >> 20} MiB. Some output is left out here.]\n"
        self._size = kept + self._file.write(note.encode() + end)
        self._start = min(self._start, kept)
