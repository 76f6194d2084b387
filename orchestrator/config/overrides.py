"""Parses the command line's overrides with Hydra's grammar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from orchestrator.config.space import Dimension
from orchestrator.config.space_syntax import dimension_of, overrides_parser
from orchestrator.config.yaml_files import MAX_DEPTH
from orchestrator.errors import BadInput
from orchestrator.trees import Tree

# The grammar has no accents, brackets or '=' in a bare value, and reads some ids as numbers.
_TEXT_KEY = re.compile(
    r"reload|name|tracking\.(uri|experiment)|cluster\.address|.*(_dir|path)|objective\.require"
    r"|data\.(label|group|time|sheet)|cluster\.slurm\.(partition|account|time|mem)"
)
_NAME = r"""\s*(?:'([^']*)'|"([^"]*)"|([^,'"\[\]{}\s][^,\[\]{}]*?))\s*"""
_LIST_OF_NAMES = re.compile(rf"\[{_NAME}(?:,{_NAME})*\]")
_PLAIN_TEXT = re.compile(r"[^,'\"\[\]{}()=$\\]+")
_OPTIONS = re.compile(r"cluster\.slurm\.options=-")
_NESTING = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)


@dataclass(frozen=True)
class Override:
    key: str
    value: Any = None
    # "", "+", "++" or "~", as in Hydra.
    prefix: str = ""
    # The key is a config group, such as `data`, and the value names one of its files.
    is_group: bool = False
    # Set in place of `value` where the override sweeps.
    dimension: Dimension | None = None


def parse_overrides(
    given: Sequence[str | Tree], loader: ConfigLoader, groups: set[str]
) -> list[Override]:
    """Each is a word of the command line, or values by dotted key."""
    parser, overrides = overrides_parser(loader), []
    for item in given:
        if isinstance(item, str):
            overrides.append(_parse(item, parser, groups))
        else:
            overrides += (_of_value(head, value, groups) for head, value in item.items())
    return overrides


def _of_value(head: str, value: Any, groups: set[str]) -> Override:
    key = head.lstrip("+~")
    return Override(key, value, head.removesuffix(key), key in groups and isinstance(value, str))


def _parse(text: str, parser: OverridesParser, groups: set[str]) -> Override:
    head, equals, raw = text.partition("=")
    key = head.lstrip("+~")
    prefix = head.removesuffix(key)
    key = key.removeprefix("sweep.space.")
    if not key or (not equals and prefix != "~"):
        raise BadInput(f"'{text}' is not an override. Write KEY=VALUE, such as optim.lr=0.1.")
    if key.split(".")[0].split("/")[0] == "hydra":
        raise BadInput(f"{key}: Hydra only composes the config here. See output_dir and sweep.")
    if max(accumulate(_NESTING.get(character, 0) for character in raw), default=0) > MAX_DEPTH:
        raise BadInput(f"{key}: the value nests past the limit of {MAX_DEPTH} levels.")
    is_text = bool(_TEXT_KEY.fullmatch(key))
    try:
        parsed: HydraOverride = parser.parse_overrides([prefix + key + equals + raw])[0]
    except HydraException as error:
        if is_text or _PLAIN_TEXT.fullmatch(raw) or _OPTIONS.match(f"{key}={raw}"):
            return Override(key, raw, prefix, key in groups)
        if key.startswith(("data.", "cluster.slurm.")) and _LIST_OF_NAMES.fullmatch(raw):
            names = re.findall(rf"{_NAME}[,\]]", raw[1:])
            return Override(key, ["".join(name) for name in names], prefix)
        raise BadInput(
            f"{key}: cannot read '{raw}' ({str(error).splitlines()[0]}). Text with commas or "
            f"brackets needs quotes that reach the program: \"{key}='...'\""
        ) from None
    if parsed.is_sweep_override():
        return Override(key, raw, prefix, key in groups, dimension_of(parsed, key in groups))
    value = parsed.value()
    if is_text and value is not None and not isinstance(value, str):
        value = raw
    return Override(key, value, prefix, key in groups and not isinstance(value, dict))
