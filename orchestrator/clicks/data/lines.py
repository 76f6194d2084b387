"""Click logs as blocks of numbered lines."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from orchestrator.data.plain_text import (
    DELIMITERS,
    NAME_THE_ENCODING,
    UNPACKING_ERRORS,
    delimiter_of,
    encoding_of,
    mended,
    open_unpacked,
)
from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput

_BLANK = f" \n\x1a{DELIMITERS}"
_BLOCK_CHARACTERS = 4 << 20
_SAMPLE_BYTES = 4096
_ESCAPED = re.compile(r"\\x[89a-f]")
_EXCELS_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)

# Reports the cell at a position, given what is wrong with it.
Blame = Callable[[int, str], NoReturn]


@dataclass(frozen=True)
class Lines:
    """Lines that are not blank, each with its number in the file."""

    path: Path
    texts: list[str]
    numbers: list[int]

    @property
    def delimiter(self) -> str:
        return delimiter_of(self.texts[:20])

    def without_first(self) -> "Lines":
        return Lines(self.path, self.texts[1:], self.numbers[1:])

    def fail(self, row: int, slot: str | None, problem: str) -> NoReturn:
        place = f", slot {slot}" if slot else ""
        raise BadInput(f"{self.path}, line {self.numbers[row]}{place}: {problem}")

    def blame(self, slot: str) -> Blame:
        """For cells that are one to a line."""
        return lambda row, problem: self.fail(row, slot, problem)


def read_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    """Refuses a file that has none."""
    done, empty = 0, True
    try:
        with open_unpacked(path) as raw:
            codec = encoding_of(raw.peek(_SAMPLE_BYTES), encoding)
            unknown = not encoding and codec == "utf-8"
            # Stray bytes in a known encoding are escaped, so that categories stay distinct.
            text = io.TextIOWrapper(
                raw, codec, "surrogateescape" if unknown else "backslashreplace"
            )
            while block := text.readlines(_BLOCK_CHARACTERS):
                if not done and "\0" in block[0]:
                    raise BadInput(f"{path} is not text. Give CSV, TSV or MultiSlot, or its gzip.")
                whole = "".join(block)
                if unknown and not whole.isascii():
                    whole = mended(whole, path, NAME_THE_ENCODING, partial(tell, str(path)))
                    block = io.StringIO(whole).readlines()
                elif _ESCAPED.search(whole):
                    tell(str(path), f"{path} is not {codec} throughout. {NAME_THE_ENCODING}")
                if not done and _EXCELS_HINT.fullmatch(block[0]):
                    block[0] = "\n"
                kept = [row for row, line in enumerate(block) if line.lstrip(_BLANK)]
                if kept:
                    empty = False
                    yield Lines(path, [block[row] for row in kept], [done + 1 + r for r in kept])
                done += len(block)
    except (OSError, *UNPACKING_ERRORS) as error:
        raise BadInput(f"{path} cannot be read to its end: {error}.") from None
    if empty:
        raise BadInput(f"{path} is empty.")
