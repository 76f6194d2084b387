"""Fills in `${...}` in a config, within a limit on how much that may stand for."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.errors import BadInput
from orchestrator.trees import ABSENT, Tree, assign, copied, escaped, flatten, lookup

# What all the interpolations of a config may stand for, with each written out.
MAX_VALUES = 20_000
MAX_CHARACTERS = 1 << 22

_READS_OUTSIDE = re.compile(r"\$\{(oc\.env|now):")
_READS_A_KEY = re.compile(r"\$\{(?!(oc\.env|oc\.decode|now):)")
_INNERMOST = re.compile(r"\$\{((?:(?!\$\{)[^}])*)\}")
_ALIAS = re.compile(r"\$\{\s*([^:${}\s]+)\s*\}\Z")
_HYDRA = re.compile(r"(?<!\\)\$\{\s*hydra:\s*([\w./-]+)\s*\}")
_NO_HYDRA = (
    "of Hydra's own values, only ${hydra:runtime.cwd}, ${hydra:job.name} and "
    "${hydra:runtime.choices.GROUP} of a chosen group exist here. A run's folder lies under "
    "output_dir, and a training function gets it as context.artifacts."
)


def resolve(tree: Tree, only: Sequence[str] | None = None) -> Tree:
    """A copy with every interpolation filled in. `only` picks top-level keys."""
    wanted = tree if only is None else {key: tree[key] for key in only if key in tree}
    if "${" not in (text := repr(wanted)) and "???" not in text:
        return copied(wanted)
    try:
        _Expansion(tree).require_within_limits(wanted)
        config = OmegaConf.create(tree)
        values = {key: config[key] for key in wanted}
        return {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }
    except OmegaConfBaseException as error:
        reason = _NO_HYDRA if "HydraConfig" in str(error) else str(error).splitlines()[0]
        raise BadInput(f"{_dotted(str(error.full_key))}: {reason}") from None
    except RecursionError:
        raise BadInput("The config's interpolations form a circle, or too long a chain.") from None


def with_environment_frozen(tree: Tree) -> Tree:
    """Fills in the values that come only from the environment or the clock, which a later
    resume must not read again. Those that refer to other keys stay as they are."""
    frozen = copied(tree)
    for key, value in flatten(tree).items():
        if _READS_OUTSIDE.search(text := repr(value)) and not _READS_A_KEY.search(text):
            assign(alone := dict[str, Any](), key, value)
            assign(frozen, key, escaped(lookup(resolve(alone), key)))
    return frozen


def with_hydra_values(value: Any, known: Mapping[str, str]) -> Any:
    """Fills in `${hydra:...}`, unless a Hydra application that calls us has its own."""
    if isinstance(value, dict):
        return {key: with_hydra_values(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [with_hydra_values(item, known) for item in value]
    if isinstance(value, str) and not HydraConfig.initialized():
        return _HYDRA.sub(lambda m: escaped(known[m[1]]) if m[1] in known else m[0], value)
    return value


class _Size(NamedTuple):
    values: int = 0
    characters: int = 0


class _Expansion:
    """Measures what interpolations stand for without writing it out, as OmegaConf would."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._sizes: dict[str, _Size] = {}

    def require_within_limits(self, wanted: Tree) -> None:
        total = _Size()
        for key, value in flatten(wanted).items():
            if "${" in repr(value):
                total = _limited(key, [total, self._size(key, value)])

    def _size(self, key: str, value: Any) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = _Size()  # OmegaConf names a circle itself.
            if isinstance(value, dict | list):
                children = value.items() if isinstance(value, dict) else enumerate(value)
                parts = [self._size(f"{key}.{name}", child) for name, child in children]
            else:
                parts = [_Size(0, len(str(value))), *self._referred_to(key, str(value))]
            self._sizes[key] = _limited(key, [_Size(1, 0), *parts])
        return self._sizes[key]

    def _referred_to(self, key: str, text: str) -> list[_Size]:
        sizes = []
        while found := _INNERMOST.search(text):
            # A resolver's arguments may be keys too, as those of oc.select are.
            _, _, arguments = found[1].rpartition(":")
            named = [self._locate(key, word) for word in re.findall(r"[^\s,'\"]+", arguments)]
            sizes += [self._size(*entry) for entry in named if entry]
            before = text[: found.start()]
            is_nested = before.count("${") > before.count("}")
            text = (
                before + (self._text_of(key, found[0]) if is_nested else "") + text[found.end() :]
            )
            _limited(key, sizes)
        return sizes

    def _locate(self, origin: str, reference: str) -> tuple[str, Any] | None:
        """The entry that a reference names, or the interpolation through which it leads."""
        path = reference.lstrip(".")
        ups = len(reference) - len(path)
        parts = [*(origin.split(".")[:-ups] if ups else []), *_dotted(path).split(".")]
        for length in range(1, len(parts) + 1):
            key = ".".join(parts[:length])
            if (value := lookup(self._tree, key)) is ABSENT:
                return None
            if length < len(parts) and isinstance(value, str) and (alias := _ALIAS.match(value)):
                return self._locate(key, ".".join([alias[1], *parts[length:]]))
            if length == len(parts) or isinstance(value, str):
                return key, value
        return None

    def _text_of(self, key: str, interpolation: str) -> str:
        """Its value, which is part of the name of another key. It is known to be small."""
        OmegaConf.update(self._scratch, key, interpolation)
        value = OmegaConf.select(self._scratch, key, throw_on_resolution_failure=False)
        OmegaConf.update(self._scratch, key, lookup(self._tree, key))
        return re.sub(r"[${}]", "", str(value))

    @cached_property
    def _scratch(self) -> DictConfig:
        return OmegaConf.create(self._tree)


def _limited(key: str, sizes: list[_Size]) -> _Size:
    total = _Size(sum(size.values for size in sizes), sum(size.characters for size in sizes))
    if total.values > MAX_VALUES or total.characters > MAX_CHARACTERS:
        raise BadInput(
            f"{key}: with its interpolations written out, the config is past the limit of "
            f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters."
        )
    return total


def _dotted(key: str) -> str:
    return key.replace("[", ".").replace("]", "").lstrip(".")
