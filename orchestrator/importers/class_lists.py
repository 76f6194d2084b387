"""Reads lists of class names, and mappings between them."""

import csv
from pathlib import Path

from orchestrator.data.plain_text import decode, delimiter_of
from orchestrator.errors import BadInput
from orchestrator.importers.torch7_file import Table, is_torch7, read_torch7

_SEPARATORS = "\t,;"
_LONGEST_LINE = 100_000


def read_class_list(path: Path) -> list[str]:
    """A name a line, or a Torch7 table of strings."""
    content = _content(path)
    # A text list may begin with the class "3", as a text-mode table does.
    if path.suffix.lower() == ".t7" or (is_torch7(content) and b"\0" in content[:4:2]):
        table = read_torch7(content, path)
        names = table.sequence() if isinstance(table, Table) else None
        if not names or not all(isinstance(name, str) for name in names):
            raise BadInput(f"{path} should hold one list of strings, the names of the classes.")
        return names
    return [line for _, line in _lines(content, path)]


def read_class_mapping(path: Path) -> dict[str, str]:
    """An old name and a new one a line, with a tab, comma or semicolon between them."""
    renames: dict[str, str] = {}
    for number, line in _lines(_content(path), path):
        # Spreadsheets add empty rows and cells, and a line that names the separator.
        if not line.strip(_SEPARATORS) or line.startswith("sep="):
            continue
        if len(pair := _cells(line)) != 2:
            raise BadInput(f"{path}, line {number}: should be OLD,NEW, found {line[:80]!r}.")
        old, new = pair
        if renames.setdefault(old, new) != new:
            raise BadInput(f"{path}, line {number}: '{old}' is already mapped to '{renames[old]}'.")
    return renames


def _cells(line: str) -> list[str]:
    delimiter = delimiter_of([line.strip(_SEPARATORS)], _SEPARATORS)
    cells = next(csv.reader([line[:_LONGEST_LINE]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _content(path: Path) -> bytes:
    if not path.is_file():
        raise BadInput(f"{path} does not exist, or is not a file.")
    return path.read_bytes()


def _lines(content: bytes, path: Path) -> list[tuple[int, str]]:
    text = decode(content, path, advice="Save it as UTF-8.")
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise BadInput(f"{path} is empty. It should have a class on each line.")
    return lines
