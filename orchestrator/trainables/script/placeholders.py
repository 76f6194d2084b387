"""How a command's parameters become its words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.config.parameters import OWN_SECTIONS, parameter_key
from orchestrator.errors import BadInput, nearest
from orchestrator.schema import Config
from orchestrator.trees import as_text

_WORD_LISTS = ("flags", "overrides")
_BUILT_IN = (*_WORD_LISTS, "params", "dir", "seed")
# ${NAME} belongs to a shell.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.@/-]+)\}")
_BARE_IN_HYDRA = re.compile(r"[A-Za-z_/.][\w/.:+-]*", re.ASCII)
_HYDRAS_OWN_WORDS = re.compile(r"true|false|null|inf|nan|\.\d.*", re.IGNORECASE)


class Spelling(Config):
    """How a parameter was typed, where its value does not tell. A script may insist on `False`."""

    # Hydra's +, ++ or ~.
    prefix: str = ""
    # By the value's usual text.
    words: dict[str, str] = {}


def placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def unplaced(words: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """The parameters that have no placeholder of their own."""
    placed = {name.removeprefix("params.") for name in placeholders(words) - {*_BUILT_IN}}
    return [name for name in params if name not in placed]


def check_placeholders(words: Sequence[str], params: Mapping[str, Any], reads_all: bool) -> None:
    """`reads_all` says that the script asks for its parameters by itself."""
    found = placeholders(words)
    for word in words:
        for name in placeholders([word]).intersection(_WORD_LISTS):
            if word != f"{{{name}}}":
                raise BadInput(
                    f"command: {{{name}}} becomes several words, so it must stand alone."
                )
    alike = {_loosely(name): name for name in params}
    for name in sorted(found - {*_BUILT_IN}):
        bare = name.removeprefix("params.")
        if bare not in params and (guess := nearest(_loosely(bare), alike, cutoff=0.78)):
            raise BadInput(
                f"command: {{{name}}} names no parameter. Did you mean {{{alike[guess]}}}? Braces "
                "that are meant for the script can be given inside a parameter's value."
            )
    if reads_all or found & {*_WORD_LISTS, "params"}:
        return
    for name in unplaced(words, params):
        own = f"params.{name}" if name in _BUILT_IN else name
        section = nearest(name.split(".")[0], OWN_SECTIONS, cutoff=0.8)
        raise BadInput(
            f"{parameter_key(name)}: this parameter would not reach the command. Put {{{own}}} "
            "into it, or one of {flags}, {overrides} and {params}."
            + (f" Or did you mean {section}?" if section and "." in name else "")
        )


def _loosely(name: str) -> str:
    return name.lower().replace("-", "_")


def expanded(
    words: Sequence[str],
    params: Mapping[str, Any],
    as_typed: Mapping[str, Spelling],
    built_in: Mapping[str, str],
) -> list[str]:
    """The words to run. What a placeholder puts in is never looked at again."""
    texts, overrides = {}, {}
    for name, value in params.items():
        spelling = as_typed.get(name) or Spelling()
        typed = spelling.words.get(as_text(value))
        texts[name] = typed or (value if isinstance(value, str) else _for_hydra(value))
        assigned = "" if spelling.prefix == "~" else f"={typed or _for_hydra(value)}"
        overrides[name] = f"{spelling.prefix}{name}{assigned}"
    known = {**texts, **{f"params.{name}": text for name, text in texts.items()}, **built_in}
    rest, result = unplaced(words, params), list[str]()
    for word in words:
        if word == "{flags}":
            result += (f"--{name}={texts[name]}" for name in rest)
        elif word == "{overrides}":
            result += (overrides[name] for name in rest)
        else:
            result.append(_PLACEHOLDER.sub(lambda match: known.get(match[1], match[0]), word))
    return result


def _for_hydra(value: Any) -> str:
    """The text that Hydra's grammar reads as this value."""
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_for_hydra(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return as_text(value)
    if _BARE_IN_HYDRA.fullmatch(value) and not _HYDRAS_OWN_WORDS.fullmatch(value):
        return value
    # Only the backslashes before a quote are escapes.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), value) + "'"
