"""Reads a YAML file as people save it. Whatever is wrong is named with its file and line."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.data.plain_text import decode
from orchestrator.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 56
# With every alias written out.
MAX_VALUES = 20_000

# What a web page or a word processor puts in place of ASCII. YAML would take it for text.
_LOOKALIKES = {"\xa0": "a no-break space", "\u200b": "a zero-width space", "\ufeff": "a BOM"}
_CURLY_QUOTES = "\u201c\u201e\u2018"
_ADVICE = {"\t": " Use spaces, not tabs.", "```": " Remove the ``` lines of Markdown."}


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    text = _decoded(path)
    try:
        _inspect(text, path)
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        began = error.context_mark.line if error.context_mark else line
        within = f" ({error.context} from line {began + 1})" if began != line else ""
        written = "".join(text.split("\n")[line : line + 1])
        advice = "".join(advice for sign, advice in _ADVICE.items() if sign in written)
        raise _fault(
            path, line, f"this is not valid YAML: {error.problem}{within}.{advice}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise _fault(path, line, "this is not text. Save the file as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as a config: {error}") from None
    assert isinstance(config, DictConfig)
    return text, config


def read_plain_yaml(path: Path) -> Any:
    """Another program's file, in which `${...}` is only text."""
    return OmegaConf.to_container(read_yaml(path)[1])


def _decoded(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config.")
    text = decode(content, path, advice="Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _inspect(text: str, path: Path) -> None:
    """Walks the events, which takes neither recursion nor the memory of expanded aliases."""
    values = 0
    # For each collection that is open: its anchor and the values before it; its depth so far.
    opened: list[tuple[str | None, int]] = []
    depths = [0]
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        line = event.start_mark.line if event.start_mark else 0
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            _refuse_lookalikes(event.value, path, line)
        if not values and (isinstance(event, yaml.SequenceStartEvent) or vars(event).get("value")):
            raise _fault(path, line, "a config is a mapping, written `key: value`.")
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            depths.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), depths.pop() + 1
            anchored[anchor] = values - before, depth
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _fault(path, line, f"*{event.anchor} lies inside what it stands for.")
            size, depth = anchored.get(event.anchor, (1, 0))
            values, depths[-1] = values + size, max(depths[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if values > MAX_VALUES:
            raise _fault(
                path, line, f"with its aliases, it is past the limit of {MAX_VALUES:,} values."
            )
        if len(opened) + depths[-1] > MAX_DEPTH:
            raise _fault(path, line, f"it nests past the limit of {MAX_DEPTH} levels.")


def _refuse_lookalikes(unquoted: str, path: Path, line: int) -> None:
    for character, name in _LOOKALIKES.items():
        if character in unquoted:
            raise _fault(path, line, f"there is {name} in {unquoted!a}. Type it again.")
    if unquoted.startswith(tuple(_CURLY_QUOTES)):
        raise _fault(path, line, f"{unquoted} has curly quotes. Use straight ones.")


def _fault(path: Path, line: int, message: str) -> BadInput:
    return BadInput(f"{path}, line {line + 1}: {message}")
