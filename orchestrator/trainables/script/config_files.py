"""`{config:FILE}`: a YAML, JSON or TOML file with a trial's values set in it."""

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit
import yaml
from tomlkit.exceptions import TOMLKitError

from orchestrator.errors import BadInput, suggest

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MERGE = "tag:yaml.org,2002:merge"


def with_values(
    texts: Mapping[str, str],
    values: Mapping[str, Any],
    added: Collection[str],
    typed: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Each value goes to every file that has its key. One that is `added` goes to the first.

    Where a file has text, a number goes in as it was `typed`: 1.10 may be a version.
    """
    documents = {name: _parsed(name, text) for name, text in texts.items()}
    for key, value in values.items():
        word = (typed or {}).get(key)
        if [each for each in documents.values() if each.set(key, value, False, word)]:
            continue
        first = next(iter(documents.values()))
        if not (key in added and first.set(key, value, may_add=True)):
            raise BadInput(
                f"{key}: {' and '.join(texts)} has no such key. "
                f"{suggest(key, first.keys_below(first.root))} To add it, write +{key}=..."
            )
    return {name: document.text() for name, document in documents.items()}


def _parsed(name: str, text: str) -> "_Document":
    suffix = Path(name).suffix.lower()
    if suffix not in SUFFIXES:
        raise BadInput(f"{{config:{name}}}: the file's name must end in {', '.join(SUFFIXES)}.")
    try:
        document = {".json": _Json, ".toml": _Toml}.get(suffix, _Yaml)(text)
    except (yaml.YAMLError, TOMLKitError, ValueError, RecursionError) as error:
        raise BadInput(f"{name} cannot be read as {suffix[1:].upper()}: {error}") from None
    if not document.is_mapping(document.root):
        raise BadInput(f"{name} should be a mapping of keys.")
    return document


class _Document:
    root: Any

    def __init__(self, text: str) -> None:
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def is_mapping(self, node: Any) -> bool:
        return isinstance(node, dict)

    def is_text(self, node: Any) -> bool:
        return isinstance(node, str)

    def children(self, node: Any) -> dict[str, Any]:
        if isinstance(node, list):
            return {str(index): item for index, item in enumerate(node)}
        return dict(node) if isinstance(node, dict) else {}

    def enter(self, node: Any, name: str) -> Any:
        """The child, ready to be changed."""
        return self.children(node)[name]

    def put(self, node: Any, name: str, value: Any) -> None:
        node[int(name) if isinstance(node, list) else name] = value

    def keys_below(self, node: Any, depth: int = 3) -> list[str]:
        keys = []
        for name, child in [*self.children(node).items()][:30]:
            below = self.keys_below(child, depth - 1) if depth and self.is_mapping(child) else []
            keys += [f"{name}.{key}" for key in below] or [name]
        return keys

    def set(self, key: str, value: Any, may_add: bool, typed: str | None = None) -> bool:
        node = self.root
        while key not in (children := self.children(node)):
            # A name may have dots of its own.
            name = max((n for n in children if key.startswith(f"{n}.")), key=len, default=None)
            if name is None:
                if not (may_add and self.is_mapping(node)):
                    return False
                key, *inner = key.split(".")
                for part in reversed(inner):
                    value = {part: value}
                break
            node, key = self.enter(node, name), key.removeprefix(f"{name}.")
        self.put(node, key, typed if typed and self.is_text(children.get(key)) else value)
        return True


class _Json(_Document):
    def __init__(self, text: str) -> None:
        self.root = json.loads(text)

    def text(self) -> str:
        return json.dumps(self.root, indent=2) + "\n"


class _Toml(_Document):
    def __init__(self, text: str) -> None:
        self.root = tomlkit.parse(text)

    def put(self, node: Any, name: str, value: Any) -> None:
        try:
            super().put(node, name, value)
        except (TOMLKitError, ValueError):
            raise BadInput(f"{name}: TOML cannot hold {json.dumps(value)}.") from None

    def text(self) -> str:
        return tomlkit.dumps(self.root)


class _Yaml(_Document):
    """Works on the nodes, so that tags are kept and never run, and `1e-5` stays as it is spelt.

    It is as an edit by hand would be: a value with an anchor changes its aliases too.
    """

    def __init__(self, text: str) -> None:
        self.root = yaml.compose(text, yaml.SafeLoader)

    def is_mapping(self, node: Any) -> bool:
        return isinstance(node, yaml.MappingNode)

    def is_text(self, node: Any) -> bool:
        return isinstance(node, yaml.ScalarNode) and bool(node.style)

    def children(self, node: Any) -> dict[str, Any]:
        found, waiting, seen = dict[str, Any](), [node], set[int]()
        if isinstance(node, yaml.SequenceNode):
            return super().children(node.value)
        for each in waiting:
            if self.is_mapping(each) and id(each) not in seen:
                seen.add(id(each))
                found = {str(k.value): v for k, v in each.value if k.tag != _MERGE} | found
                for merged in (v for k, v in each.value if k.tag == _MERGE):
                    waiting += [merged] if self.is_mapping(merged) else merged.value
        return found

    def enter(self, node: Any, name: str) -> Any:
        child = self.children(node)[name]
        if not self._is_written_at(node, name):
            child = copy.copy(child)
            child.value, child.start_mark = copy.copy(child.value), None
            self._replace(node, name, child)
        return child

    def put(self, node: Any, name: str, value: Any) -> None:
        new: Any = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(value)
        if isinstance(value, str):  # Some readers take a bare 1e-5 for a number.
            new.style = "'"
        if self._is_written_at(node, name):
            old = self.children(node)[name]
            old.__class__, old.__dict__ = type(new), vars(new) | {"start_mark": old.start_mark}
        else:
            self._replace(node, name, new)

    def text(self) -> str:
        return str(
            yaml.serialize(self.root, None, yaml.SafeDumper, allow_unicode=True, width=1 << 16)
        )

    def _is_written_at(self, node: Any, name: str) -> bool:
        """An alias is the node of its anchor, which comes earlier in the file."""
        if not (self.is_mapping(node) and node.start_mark):
            return False
        marks = [(k.start_mark, v.start_mark) for k, v in node.value if k.value == name]
        return any(key and value and value.index > key.index for key, value in marks)

    def _replace(self, node: Any, name: str, child: Any) -> None:
        if not self.is_mapping(node):
            node.value[int(name)] = child
        elif name in (key.value for key, _ in node.value):
            node.value = [(k, child if k.value == name else v) for k, v in node.value]
        else:
            node.value.append((yaml.ScalarNode("tag:yaml.org,2002:str", name), child))
