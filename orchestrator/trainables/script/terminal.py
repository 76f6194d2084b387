"""The lines that a terminal would finally show of a script's output."""

import codecs
import re
from collections.abc import Iterator

MAX_LINE = 1 << 14
_OPEN_ROWS = 64
_CONTROL = re.compile(
    r"([\r\n]|\x08+|\x1b\[[0-?]{0,64}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))"
)
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,512}\x1b?)?\Z")
_MOVE = re.compile(r"\x1b\[(\d*)([ABEFGK])")


class Terminal:
    """Yields each line, with the number of its row, once the cursor has left it.

    Text after a carriage return replaces the whole line, since the remains of a longer one would
    join its numbers. A row comes again if the cursor returns to it after all.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest, self._row, self._at_start = "", 0, False
        self._rows: dict[int, str] = {}
        # Nested bars go down and up again. The rows that they redraw, and how far they go.
        self._redrawn: set[int] = set()
        self._reach = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, str]]:
        text = self._rest + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(len(text) - 600, 0))
        cut = unfinished.start() if unfinished else len(text)
        self._rest = text[cut:]
        for index, part in enumerate(_CONTROL.split(text[:cut])):
            if index % 2:
                yield from self._control(part)
            elif part:
                self._write(part)

    def close(self, is_whole: bool) -> Iterator[tuple[int, str]]:
        """A script that was ended may have been in the middle of its last line."""
        if not is_whole:
            self._rows.pop(self._row, None)
        yield from sorted(self._rows.items())
        self._rows.clear()

    def _write(self, text: str) -> None:
        if self._at_start:
            self._redrawn.add(self._row)
        before = "" if self._at_start else self._rows.get(self._row, "")
        self._rows[self._row], self._at_start = (before + text)[-MAX_LINE:], False

    def _control(self, code: str) -> Iterator[tuple[int, str]]:
        if code == "\r":
            self._at_start = True
        elif code == "\n":
            yield from self._down(1)
        elif code[0] == "\b":
            if not self._at_start and self._row in self._rows:
                self._rows[self._row] = self._rows[self._row][: -len(code)]
        elif move := _MOVE.fullmatch(code):
            count, kind = min(int(move[1] or 0), _OPEN_ROWS), move[2]
            if kind in "AF":
                self._row -= count or 1
                self._reach = max(self._reach, count or 1, max(self._rows, default=0) - self._row)
                self._at_start = True
            elif kind in "BE":
                yield from self._down(count or 1)
            elif kind == "G":
                self._at_start = self._at_start or count <= 1
            elif count or self._at_start:
                self._rows.pop(self._row, None)

    def _down(self, count: int) -> Iterator[tuple[int, str]]:
        is_plain = bool(self._rows.get(self._row)) and self._row not in self._redrawn
        self._row += count
        last = self._row if is_plain else self._row - self._reach
        for row in sorted(row for row in self._rows if row < last):
            self._redrawn.discard(row)
            yield row, self._rows.pop(row)
        self._at_start = self._row in self._rows
