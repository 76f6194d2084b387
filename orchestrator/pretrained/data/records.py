"""The records of a JSON file or a table, and what any of them may hold beside its text."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from orchestrator.data.remarks import listed
from orchestrator.errors import BadInput
from orchestrator.pretrained.data.raw_text import read_text, texts_in_sheet

Fields: TypeAlias = dict[str, Any]
# Each after the words for its place.
Records: TypeAlias = Iterator[tuple[str, Any]]

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx"}
_SPACE = re.compile(r"\s*")


def has_records(path: Path) -> bool:
    return _has_suffix(path, _JSON_SUFFIXES | _TABLE_SUFFIXES)


def read_records(path: Path, encoding: str | None, remarks: list[str]) -> Records:
    if not _has_suffix(path, _JSON_SUFFIXES):
        yield from _rows(path, encoding, remarks)
        return
    for line, value in _values(path, read_text(path, encoding)):
        if isinstance(value, list) and not (value and is_turn(value[0])):
            yield from ((f"{path}, entry {n}", _record(v)) for n, v in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", _record(value)


def _has_suffix(path: Path, suffixes: set[str]) -> bool:
    return bool(suffixes & {suffix.lower() for suffix in path.suffixes})


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """With the line on which each begins. A value may take any number of lines."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short shows only as the next one begins.
            place = len(text[: error.pos].rstrip()) if error.colno == 1 else error.pos
            line += text.count("\n", start, place)
            raise BadInput(
                f"{path}, line {line}: it is not JSON ({error.msg}). Each line should be an "
                'object such as {"prompt": "...", "answer": "..."}.'
            ) from None
        except (RecursionError, ValueError):
            raise BadInput(f"{path}, line {line}: its JSON is too deep or too long.") from None
        yield line, value


def _record(value: Any) -> Any:
    """A chat may stand bare, as the list of its turns."""
    return {"messages": value} if isinstance(value, list) else value


def _rows(path: Path, encoding: str | None, remarks: list[str]) -> Records:
    from orchestrator.tables.sheets.sources import read_sheet

    sheet = read_sheet(path, (), encoding)
    remarks += sheet.remarks
    columns = [
        map(_without_gaps, sheet.column(name).to_pylist())
        if sheet.chunks(name).type.num_fields
        else texts_in_sheet(sheet, [name])[0]
        for name in sheet.names
    ]
    for row, cells in enumerate(zip(*columns, strict=True)):
        yield f"{path}, {sheet.place(row)}", dict(zip(sheet.names, cells, strict=True))


def _without_gaps(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_gaps(inner) for key, inner in present(value).items()}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def is_turn(value: Any) -> bool:
    """A record too may have a 'role', such as the person whom its answer plays."""
    keys = value.keys() if isinstance(value, dict) else set()
    return bool(keys & {"role", "from", "speaker"} and keys & {"content", "value", "parts"})


def present(value: Any) -> Fields:
    """An object's fields. A file that was a table has every key, with null or NaN for a gap."""
    fields = value.items() if isinstance(value, dict) else ()
    return {k: v for k, v in fields if v is not None and not (type(v) is float and math.isnan(v))}


def take(fields: Fields, keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def parsed(value: Any) -> Any:
    """Nested data is often stored as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def shown(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]


def keys_with_text(fields: Fields) -> set[str]:
    return {key for key, value in fields.items() if _holds_text(value)}


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())


def naming(unread: set[str], path: Path) -> list[str]:
    names = listed([repr(key) for key in sorted(unread)], 40)
    return [f"{path}: the text under {names} is not read."] if unread else []
