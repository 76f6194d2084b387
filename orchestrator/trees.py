"""Nested dicts and lists, addressed by dotted keys such as `model.layers.4.nop`."""

import copy
import json
import re
from collections.abc import Collection
from typing import Any, TypeVar, cast

from orchestrator.errors import BadInput

Tree = dict[str, Any]
ValueT = TypeVar("ValueT")
ABSENT: Any = object()
# The key under which a mapping names Python code.
TARGET = "_target_"
# Lists the arguments that were written for an earlier target. The new one gets those that it takes.
INHERITED = "_inherited_"
_BARE_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE)


def flatten(value: Any, prefix: str = "", *, lists: bool = True) -> Tree:
    """The leaves by dotted key. With `lists=False` a list is a leaf."""
    if isinstance(value, dict) and value:
        children = list(value.items())
    elif lists and isinstance(value, list) and any(isinstance(v, dict | list) for v in value):
        children = list(enumerate(value))
    else:
        return {prefix: value} if prefix else {}
    leaves: Tree = {}
    for key, child in children:
        leaves.update(flatten(child, f"{prefix}.{key}" if prefix else str(key), lists=lists))
    return leaves


def copied(tree: ValueT) -> ValueT:
    """Quicker than `deepcopy`, which counts since each trial's config is copied several times."""
    if isinstance(tree, dict):
        return cast(ValueT, {key: copied(value) for key, value in tree.items()})
    if isinstance(tree, list):
        return cast(ValueT, [copied(value) for value in tree])
    return tree if isinstance(tree, str | int | float | None) else copy.deepcopy(tree)


def merged(base: Any, update: Any) -> Any:
    """Dicts merge key by key; anything else is replaced.

    So is a dict that gains a `_target_`, since its keys were not meant as that code's arguments.
    One whose `_target_` changes notes under INHERITED which keys it has only from before.
    """
    both_dicts = isinstance(base, dict) and isinstance(update, dict)
    if not both_dicts or (TARGET in update and TARGET not in base):
        return copied(update)
    both = {**base, **{key: merged(base.get(key), value) for key, value in update.items()}}
    _note_inherited(both, base.get(TARGET), update)
    return both


def _note_inherited(node: Tree, target_before: Any, given: Collection[str]) -> None:
    before = list(node) if node.get(TARGET) != target_before else node.get(INHERITED, ())
    if keys := [key for key in before if key not in given and not str(key).startswith("_")]:
        node[INHERITED] = keys
    elif INHERITED not in given:
        node.pop(INHERITED, None)


def lookup(tree: Any, key: str) -> Any:
    """The value at `key`, or ABSENT."""
    for part in key.split("."):
        if isinstance(tree, dict) and part in tree:
            tree = tree[part]
        elif isinstance(tree, list) and _is_index(part, tree):
            tree = tree[int(part)]
        else:
            return ABSENT
    return tree


def assign(tree: Tree, key: str, value: Any) -> None:
    """Sets `key` in place, making the dicts on the way. ABSENT deletes it."""
    *parents, last = key.split(".")
    node: Any = tree
    for depth, part in enumerate(parents):
        slot = _slot(node, part, key, parents[:depth])
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    slot = _slot(node, last, key, parents)
    if value is ABSENT:
        del node[slot]
    else:
        if slot == TARGET and TARGET not in node:
            node.clear()  # as in `merged`
        target_before = lookup(node, TARGET)
        node[slot] = merged(lookup(node, last), value)
        if target_before is not ABSENT:
            _note_inherited(node, target_before, [slot])


def escaped(value: Any) -> Any:
    """A saved config is resolved already, and must not be able to read the environment."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, str) and "${" in value:
        *heads, tail = value.split("${")
        doubled = (head + head[len(head.rstrip("\\")) :] for head in heads)
        return "".join(head + "\\${" for head in doubled) + tail
    return value


def as_text(value: Any) -> str:
    """A leaf as it is typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed(value: Any) -> str:
    """A value in Hydra's grammar, which reads it back as it is."""
    if isinstance(value, list):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{typed(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if _BARE_WORD.fullmatch(value) else quoted(value)


def quoted(text: str) -> str:
    """In Hydra's quoted text, only the backslashes before a quote are escapes."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * bool(m[2]), text) + "'"


def _is_index(part: str, items: list[Any]) -> bool:
    return part.removeprefix("-").isdecimal() and -len(items) <= int(part) < len(items)


def _slot(node: Any, part: str, key: str, above: list[str]) -> Any:
    if isinstance(node, dict):
        return part
    parent = ".".join(above)
    if not isinstance(node, list):
        raise BadInput(f"{key}: {parent} is the single value {node!r} and has no keys.")
    if not _is_index(part, node):
        raise BadInput(f"{key}: {parent} is a list with entries 0 to {len(node) - 1}.")
    return int(part)
