"""Reads lists of class names, and mappings between them."""

import codecs
import csv
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.importers.torch7_file import Table, is_torch7, read_torch7

_SEPARATORS = "\t,;"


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
        splits = (_cells(line, separator) for separator in _SEPARATORS)
        if not (pair := next((cells for cells in splits if len(cells) == 2), None)):
            raise BadInput(f"{path}, line {number}: should be OLD,NEW, found {line[:80]!r}.")
        old, new = pair
        if renames.setdefault(old, new) != new:
            raise BadInput(f"{path}, line {number}: '{old}' is already mapped to '{renames[old]}'.")
    return renames


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells if cell.strip()]


def _content(path: Path) -> bytes:
    if not path.is_file():
        raise BadInput(f"{path} does not exist, or is not a file.")
    return path.read_bytes()


def _lines(content: bytes, path: Path) -> list[tuple[int, str]]:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines or "\0" in text:
        raise BadInput(f"{path} is empty or is not text. It should have a class on each line.")
    return lines
