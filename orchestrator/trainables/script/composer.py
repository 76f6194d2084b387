"""Composes the config of a script, for which most overrides are parameters of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.composer import Composed, Composer
from orchestrator.config.overrides import Override
from orchestrator.config.parameters import parameter_key, parameter_name
from orchestrator.config.sources import users_file
from orchestrator.config.space import Dimension
from orchestrator.config.yaml_files import read_yaml
from orchestrator.errors import BadInput
from orchestrator.trainables.script.config import REPORTED_STEP
from orchestrator.trainables.script.wandb_file import LOG_BETWEEN, read_sweep_file
from orchestrator.trees import Tree, as_text, escaped, flatten, lookup, merged

# What cannot be parsed, and has none of these, is meant as text.
_LOOKS_LIKE_GRAMMAR = re.compile(r".*,.*|\s*\[.*|(range|choice|interval|tag|glob|sort)\(.*", re.S)
_WANDB = "trial.wandb"
_SCRIPT = re.compile(r"[\w./-]+\.(py|sh|R|jl|pl|rb|js)")


def names_command(given: Sequence[str | Tree], config_dirs: Sequence[Path]) -> bool:
    """A script is typed, or named by the user's experiment or config.yaml."""
    pairs = [pair for item in given for pair in _pairs(item)]
    if any(head.lstrip("+") in ("command", _WANDB) for head, _ in pairs):
        return True
    if _root_with_command(config_dirs):
        return True
    chosen = [str(value) for head, value in pairs if _is_experiment(head, value, config_dirs)]
    return bool(chosen) and ScriptComposer(config_dirs).names_command(chosen[-1].split(",")[0])


def _pairs(item: str | Tree) -> list[tuple[str, Any]]:
    return [item.partition("=")[::2]] if isinstance(item, str) else [*item.items()]


def _with_wandb_file_read(item: str | Tree) -> str | Tree:
    if isinstance(item, dict) and isinstance(file := item.get(_WANDB), str):
        return {k: v for k, v in item.items() if k != _WANDB} | read_sweep_file(Path(file))
    return item


def _is_experiment(head: str, value: Any, config_dirs: Sequence[Path]) -> bool:
    """Of the user's own. Any other `exp` may be a group of the application that is swept."""
    name = str(value).split(",")[0].removesuffix(".yaml")
    return head.lstrip("+") == "exp" and users_file(config_dirs, f"exp/{name}") is not None


def _root_with_command(config_dirs: Sequence[Path]) -> bool:
    root = users_file(config_dirs, "config")
    return root is not None and "command" in read_yaml(root)[1]


class ScriptComposer(Composer):
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        super().__init__(config_dirs)
        self._config_dirs, self._groups = config_dirs, {"exp"}

    def names_command(self, experiment: str) -> bool:
        try:
            return bool(self._root([Override("exp", experiment, is_group=True)]).tree["command"])
        except BadInput:  # It builds on the built-in groups, or has a fault that Composer names.
            return False

    def _root(self, overrides: Sequence[Override]) -> Composed:
        own = _root_with_command(self._config_dirs)
        tree, choices = self._files("config" if own else "command", overrides)
        return Composed(merged(self._files("command", []).tree, tree) if own else tree, choices)

    def parse(self, given: Sequence[str | Tree]) -> list[Override]:
        overrides, as_typed = [], {}
        for item in map(_with_wandb_file_read, given):
            for head, value in _pairs(item):
                key = head.lstrip("+~").removeprefix("sweep.space.")
                name, prefix = parameter_name(key), head[: len(head) - len(head.lstrip("+~"))]
                if name in (None, "params") or _is_experiment(head, value, self._config_dirs):
                    parsed = super().parse([item if isinstance(item, str) else {head: value}])
                    overrides += parsed
                    continue
                assert name is not None
                override, words = Override(parameter_key(name), value), dict[str, str]()
                if isinstance(item, str):
                    override, words = self._parameter(name, value)
                overrides.append(replace(override, prefix=prefix))
                if prefix or words:
                    as_typed[name] = {"prefix": prefix, "words": words}
        return [*overrides, Override("as_typed", as_typed, "++")] if as_typed else overrides

    def _parameter(self, name: str, text: str) -> tuple[Override, dict[str, str]]:
        """Also how its values were typed, where that is not how they would be written."""
        key = parameter_key(name)
        try:
            # Hydra's grammar takes fewer names than a script does.
            (parsed,) = super().parse([f"params.{re.sub(r'[^A-Za-z0-9_]', '_', name)}={text}"])
        except BadInput:
            if _LOOKS_LIKE_GRAMMAR.fullmatch(text):
                raise
            return Override(key, text), {}
        dimension = parsed.dimension
        values = (dimension.choices or []) if dimension else [parsed.value]
        typed = [word.strip() for word in text.split(",")]
        words = {}
        if not re.search(r"[\[\](){}'\"\\]", text) and len(typed) == len(values):
            words = {as_text(value): word for value, word in zip(values, typed, strict=True)}
            if dimension and len(words) < len(set(typed)):  # 1.1 and 1.10 are versions.
                dimension, words = dimension.model_copy(update={"choices": typed}), {}
        if dimension:
            dimension = dimension.model_copy(update={"key": key})
        words = {usual: word for usual, word in words.items() if usual != word}
        return Override(key, parsed.value, dimension=dimension), words

    def parse_space(self, space: dict[str, Any]) -> list[Dimension]:
        space, rounded = dict(space), {}
        for key, entry in space.items():
            if isinstance(entry, dict) and LOG_BETWEEN in entry:
                space[key], (low, high) = entry["values"], entry[LOG_BETWEEN]
                rounded[key] = {"low": low, "high": high, "log": True, "ordered": True}
        return [
            d.model_copy(
                update={"key": _key(d.key), "when": {_key(k): v for k, v in d.when.items()}}
                | rounded.get(d.key, {})
            )
            for d in super().parse_space(space)
        ]

    def compose(self, overrides: Sequence[Override], saved: Tree | None = None) -> Tree:
        own = [o for o in overrides if _is_setting(o)]
        tree = super().compose(own, saved)
        if not isinstance(tree["params"], dict) or not isinstance(tree["trial"], dict):
            raise BadInput("params, trial: each should be a mapping of keys.")
        params = tree["params"] = dict(_declared(tree))
        for override in overrides:
            if not _is_setting(override) and (name := parameter_name(override.key)):
                if override.prefix == "~" and name in params:
                    del params[name]
                else:
                    params[name] = escaped(override.value)
        tree["trial"].setdefault("directory", escaped(os.getcwd()))
        _choose_defaults(tree)
        return tree


def _key(key: str) -> str:
    name = parameter_name(key)
    return key if name is None else parameter_key(name)


def _is_setting(override: Override) -> bool:
    key = override.key
    typed = key == "as_typed" and override.prefix == "++"
    return override.is_group or typed or parameter_name(key) in (None, "params")


def _declared(tree: Tree) -> Iterator[tuple[str, Any]]:
    """The parameters of a file, which may nest them and mark them with Hydra's `+`."""
    for head, value in flatten(tree["params"], lists=False).items():
        name = head.lstrip("+")
        if name != head:
            tree.setdefault("as_typed", {}).setdefault(name, {"prefix": head.removesuffix(name)})
        yield name, value


def _choose_defaults(tree: Tree) -> None:
    """The first pattern is the objective, and the script gives the run its name."""
    metrics = tree["trial"].get("metrics")
    names = [name for name in metrics if name != REPORTED_STEP] if isinstance(metrics, dict) else []
    if names and lookup(tree, "objective.metric") == "neg_loss" and "neg_loss" not in names:
        tree["objective"]["metric"] = names[0]
    if tree["name"] == "command" and (script := _SCRIPT.search(str(tree["command"]))):
        tree["name"] = Path(script[0]).stem
