"""How a script's parameters become its words."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from orchestrator.config.parameters import OWN_SECTIONS, parameter_key
from orchestrator.errors import BadInput, nearest
from orchestrator.schema import Config
from orchestrator.trees import as_text

# W&B's macros, as its agent spells a parameter in each.
WANDB_WORDS = {
    "args": ["--{}={}"],
    "args_no_boolean_flags": ["--{}={}"],
    "args_no_equals": ["--{0}", "{1}"],
    "args_no_hyphens": ["{}={}"],
    "args_append_hydra": ["+{}={}"],
    "args_override_hydra": ["++{}={}"],
}
CONFIG, WANDB = "config:", "wandb:"
_WORD_LISTS = ("flags", "overrides", *(WANDB + name for name in WANDB_WORDS))
_OF_TRIAL = ("dir", "seed", "port")
_BUILT_IN = (*_WORD_LISTS, "params", *_OF_TRIAL)
# ${NAME} belongs to a shell.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.@/-]+|(?:config|wandb):[^{}]+)\}")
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


def config_files(words: Sequence[str]) -> list[str]:
    return sorted(n.removeprefix(CONFIG) for n in placeholders(words) if n.startswith(CONFIG))


def mentions(name: str, words: Sequence[str], params: Mapping[str, Any]) -> bool:
    """Whether one of the trial's own placeholders is in the command, or in a value."""
    return name in placeholders([*words, *map(as_text, params.values())])


def filled(value: Any, built_in: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: filled(item, built_in) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, built_in) for item in value]
    if not isinstance(value, str):
        return value
    own = {name: built_in[name] for name in _OF_TRIAL if name in built_in}
    text = _PLACEHOLDER.sub(lambda match: own.get(match[1], match[0]), value)
    return int(text) if value in ("{seed}", "{port}") and text != value else text


def unplaced(words: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """The parameters that have no placeholder of their own."""
    placed = {_parameter(name) for name in placeholders(words) - {*_BUILT_IN}}
    placed |= {"port"} & placeholders(words)
    return [name for name in params if name not in placed]


def _parameter(placeholder: str) -> str:
    return placeholder.removeprefix("--").removeprefix("params.")


def check_placeholders(words: Sequence[str], params: Mapping[str, Any], reads_all: bool) -> None:
    """`reads_all` says that the script asks for its parameters by itself."""
    found = placeholders(words)
    for word in words:
        for name in placeholders([word]):
            is_switch = name.startswith("--") and _parameter(name) in params
            if (is_switch or name in _WORD_LISTS) and word != f"{{{name}}}":
                raise BadInput(
                    f"command: {{{name}}} becomes several words, so it must stand alone."
                )
    alike = {_loosely(name): name for name in params}
    for name in sorted(name for name in found - {*_BUILT_IN} if ":" not in name):
        bare = _parameter(name)
        if bare not in params and (guess := nearest(_loosely(bare), alike, cutoff=0.78)):
            raise BadInput(
                f"command: {{{name}}} names no parameter. Did you mean {{{alike[guess]}}}? Braces "
                "that are meant for the script can be given inside a parameter's value."
            )
    if reads_all or found & {*_WORD_LISTS, "params"} or config_files(words):
        return
    for name in unplaced(words, params):
        own = f"params.{name}" if name in _BUILT_IN else name
        section = nearest(name.split(".")[0], OWN_SECTIONS, cutoff=0.8)
        raise BadInput(
            f"{parameter_key(name)}: this parameter would not reach the command. Put {{{own}}} "
            "into it, or one of {flags}, {overrides}, {config:FILE} and {params}."
            + (f" Or did you mean {section}?" if section and "." in name else "")
        )


def _loosely(name: str) -> str:
    return name.lower().replace("-", "_")


def expanded(
    words: Sequence[str],
    params: Mapping[str, Any],
    as_typed: Mapping[str, Spelling],
    built_in: Mapping[str, str],
    wandb_config: Mapping[str, Any] | None = None,
) -> list[str]:
    """The words to run. What a placeholder puts in is never looked at again."""
    params, texts, overrides = filled(dict(params), built_in), {}, {}
    for name, value in params.items():
        spelling = as_typed.get(name) or Spelling()
        typed = spelling.words.get(as_text(value))
        texts[name] = typed or _word(value)
        assigned = "" if spelling.prefix == "~" else f"={typed or _for_hydra(value)}"
        overrides[name] = f"{spelling.prefix}{name}{assigned}"
    known = {**texts, **{f"params.{name}": text for name, text in texts.items()}, **built_in}
    if "port" in params:  # A script's own parameter of that name comes first.
        known["port"] = texts["port"]
    if wandb_config is not None:
        known[f"{WANDB}args_json"] = json.dumps(wandb_config)
    rest, result = unplaced(words, params), list[str]()
    for word in words:
        alone = match[1] if (match := _PLACEHOLDER.fullmatch(word)) else ""
        if alone.startswith("--"):
            result += _switch(name := _parameter(alone), params.get(name), texts.get(name, ""))
        elif alone.startswith(WANDB) and alone in _WORD_LISTS:
            result += _wandb_words(alone.removeprefix(WANDB), wandb_config or {})
        elif word == "{flags}":
            result += (f"--{name}={texts[name]}" for name in rest)
        elif word == "{overrides}":
            result += (overrides[name] for name in rest)
        else:
            result.append(_PLACEHOLDER.sub(lambda match: known.get(match[1], match[0]), word))
    return result


def _switch(name: str, value: Any, text: str) -> list[str]:
    if value is None or value is False:
        return []
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}" if value is True else f"--{name}={text}"]


def _wandb_words(macro: str, config: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in config.items():
        if macro == "args_no_boolean_flags" and isinstance(value, bool):
            words += _switch(name, value, "")
        else:
            text = _word(value) if isinstance(value, float) else str(value)
            words += (form.format(name, text) for form in WANDB_WORDS[macro])
    return words


def _word(value: Any) -> str:
    """argparse takes -1e-05 for a flag, but not -0.00001."""
    if isinstance(value, float) and value < 0 and "e" in repr(value):
        return f"{Decimal(repr(value)):f}" + ("" if value > -1 else ".0")
    return value if isinstance(value, str) else _for_hydra(value)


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
