"""Hydra chooses and merges the files; values from the command line go on top.

Values are set on plain data, not through Hydra, so that a key with a default needs no `+`,
a typo meets the schema and its suggestions, and a sweep composes its files only once.
"""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.config.interpolation import with_hydra_values
from orchestrator.config.overrides import Override, parse_overrides
from orchestrator.config.sources import config_loader, users_file
from orchestrator.config.space import Dimension
from orchestrator.config.space_syntax import parse_space
from orchestrator.errors import BadInput, nearest, suggest
from orchestrator.trees import ABSENT, TARGET, Tree, assign, escaped, flatten, lookup, merged

# These say where and how a run executes, and leave its results alone.
OPERATIONAL_KEYS = (
    *("output_dir", "launcher", "resources", "cluster", "tracking", "sweep", "trial", "tags"),
)
_SECTION_GROUPS = ("data", "model", "task", "optim", "schedule", "engine")
# `beta2` beside `beta1`, or `rate_d` beside `rate_g`, is another key and no slip.
_VARIANT_MARK = re.compile(r"\d+|(^|(?<=_))[a-zA-Z]($|(?=_))")


class Composed(NamedTuple):
    tree: Tree
    # The file that was chosen from each group.
    choices: dict[str, str]


class Composer:
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self._loader = config_loader(config_dirs)
        self._users_root = users_file(config_dirs, "config")
        found = self._loader.repository.get_group_options("", ObjectType.GROUP)
        self._composed: dict[tuple[str, ...], Composed] = {}
        self._groups = {
            group for group in (*found, "exp") if group != "hydra" and self.options(group)
        }

    def options(self, group: str) -> list[str]:
        # The loader's own method copies the whole repository at each call.
        return self._loader.repository.get_group_options(group)

    def groups(self) -> dict[str, list[str]]:
        return {group: self.options(group) for group in sorted(self._groups)}

    def parse(self, given: Sequence[str | Tree]) -> list[Override]:
        return parse_overrides(given, self._loader, self._groups)

    def parse_space(self, space: dict[str, Any]) -> list[Dimension]:
        return list(parse_space(space, self._loader, self._groups))

    def compose(self, overrides: Sequence[Override], saved: Tree | None = None) -> Tree:
        """The config with its interpolations unresolved. `saved` stands in for the defaults."""
        if saved is None:
            tree, choices = self._root(overrides)
        else:
            tree = _on_top_of(self._root([]).tree, escaped(saved), keep_nulls=True)
            chosen, choices = self._files("reload", overrides)
            tree = _on_top_of(tree, chosen, keep_nulls=False)
        metric = lookup(tree, "objective.metric")
        # A new `_target_` clears its section, which must not undo the arguments given with it.
        for override in sorted(overrides, key=lambda o: not _names_code_for_section(o)):
            if not override.is_group:
                apply_value(tree, override)
        _forget_mode_of(metric, tree, overrides)
        _forget_steps(tree, overrides)
        known = {f"runtime.choices.{group}": choice for group, choice in choices.items()}
        known |= {"runtime.cwd": os.getcwd(), "job.name": "orchestrator"}
        return cast(Tree, with_hydra_values(tree, known))

    def _root(self, overrides: Sequence[Override]) -> Composed:
        if self._users_root is None:
            return self._files("config", overrides)
        try:
            if missing := [g for g in _SECTION_GROUPS if g not in self._files("config", []).tree]:
                raise BadInput(f"It lacks the sections {', '.join(missing)}.")
        except BadInput as error:
            raise BadInput(
                f"{self._users_root} takes the place of the built-in config.yaml, and cannot do "
                f"its work. {error}\nGive --config-dir a folder without that file. To sweep a "
                "Hydra application as it is, end the command with: -- python train.py {overrides}"
            ) from None
        return self._files("config", overrides)

    def _files(self, primary: str, overrides: Sequence[Override]) -> Composed:
        choices = {o.key: o for o in overrides if o.is_group}
        texts = [self._group_override(override) for override in choices.values()]
        if (key := (primary, *texts)) not in self._composed:
            self._composed[key] = self._load(primary, texts)
        return copy.deepcopy(self._composed[key])

    def _load(self, primary: str, texts: list[str]) -> Composed:
        try:
            config = self._loader.load_configuration(primary, texts, RunMode.RUN)
        except MissingConfigException as error:
            raise BadInput(str(error).partition("Config search path")[0].strip()) from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise BadInput(f"{error}\n{error.__cause__ or ''}".strip()) from None
        except RecursionError:
            raise BadInput("Some config files inherit from each other in a circle.") from None
        OmegaConf.set_struct(config, False)
        choices = config.pop("hydra").runtime.choices.items()
        tree = cast(Tree, OmegaConf.to_container(config))
        if own := [key for key in _SECTION_GROUPS if lookup(tree, f"{key}.{TARGET}") is not ABSENT]:
            layered = self._layered(primary, texts)
            tree |= {key: layered[key] for key in own}
        return Composed(tree, {group: str(choice) for group, choice in choices if choice})

    def _layered(self, primary: str, texts: list[str]) -> Tree:
        """The same files by the rule of `merged`. Hydra would mix a `_target_` with a default."""
        tree: Tree = {}
        for file in self._loader.compute_defaults_list(primary, texts, RunMode.RUN).defaults:
            loaded = self._loader.repository.load_config(file.config_path or "")
            assert loaded is not None
            content: Any = OmegaConf.to_container(loaded.config)
            for part in reversed(file.package.split(".") if file.package else []):
                content = {part: content}
            tree = merged(tree, content)
        return tree

    def _group_override(self, override: Override) -> str:
        group, options = override.key, self.options(override.key)
        if override.prefix == "~":
            return f"~{group}"
        choice = str(override.value).removesuffix(".yaml")
        if not self._loader.repository.config_exists(f"{group}/{choice}"):
            raise BadInput(f"{group}: there is no '{choice}'. {suggest(choice, options)}")
        return f"{'' if group in _SECTION_GROUPS else '+'}{group}='{choice}'"


def _names_code_for_section(override: Override) -> bool:
    return override.key.partition(".")[2] == TARGET


def _forget_mode_of(earlier: Any, tree: Tree, overrides: Sequence[Override]) -> None:
    """A file's `mode: min` was meant for the file's metric, not for another in its place."""
    metric = lookup(tree, "objective.metric")
    if metric in (earlier, ABSENT):
        return
    if not any("objective.mode" in flatten(o.value, o.key) for o in overrides):
        assign(tree, "objective.mode", "auto")


def _forget_steps(tree: Tree, overrides: Sequence[Override]) -> None:
    """A length in epochs that is typed wins over one in steps that is only inherited."""
    typed = {key for o in overrides for key in flatten(o.value, o.key)}
    if not isinstance(train := tree.get("train"), dict):
        return
    if "train.epochs" in typed and "train.steps" not in typed and train.get("steps"):
        train["steps"] = None
    if typed & {"train.epochs", "train.steps"} and "train.eval_every" not in typed:
        train["eval_every"] = train.get("eval_every") if train.get("steps") else None


def apply_value(tree: Tree, override: Override) -> None:
    require_declared(tree, override)
    assign(tree, override.key, ABSENT if override.prefix == "~" else override.value)


def require_declared(tree: Tree, override: Override) -> None:
    """Catches the typos that no schema can."""
    key = override.key
    if lookup(tree, key) is ABSENT:
        if override.prefix == "~":
            raise BadInput(f"~{key}: there is no such key to remove.")
        if key.startswith("vars.") and not override.prefix:
            known = flatten(tree.get("vars") or {}, "vars").keys() - {"vars"}
            hint = suggest(key, known) if known else ""
            raise BadInput(f"{key}: unknown key; add it with +{key}=... {hint}")
        if key.startswith("trainer.") and not override.prefix and (meant := _slip_for(tree, key)):
            raise BadInput(f"{key}: unknown key; add it with +{key}=... Did you mean '{meant}'?")


def _slip_for(tree: Tree, key: str) -> str | None:
    """The key that was probably meant. A function may take any, so new ones need no `+`."""
    parent, _, name = key.rpartition(".")
    if (section := lookup(tree, parent)) is ABSENT:
        return _slip_for(tree, parent) if "." in parent else None
    stem = _VARIANT_MARK.sub("", name)
    names = [str(known) for known in section] if isinstance(section, dict) else []
    meant = nearest(name, [n for n in names if _VARIANT_MARK.sub("", n) != stem], cutoff=0.8)
    return meant and f"{parent}.{meant}"


def _on_top_of(base: Tree, given: Tree, keep_nulls: bool) -> Tree:
    """A section of another kind replaces the base's; one of the same kind is merged into it."""
    tree = dict(base)
    for key, section in given.items():
        if key in _SECTION_GROUPS and isinstance(section, dict):
            if keep_nulls or _is_another_kind(section, base[key]):
                tree[key] = section
                continue
            # A group file's nulls are placeholders, which must not wipe a saved value.
            section = {k: value for k, value in section.items() if value is not None}
        tree[key] = merged(base.get(key), section)
    return tree


def _is_another_kind(section: Tree, base: Tree) -> bool:
    if TARGET in section:
        return bool(section[TARGET] != base.get(TARGET))
    if TARGET in base:
        return "name" in section or isinstance(section.get("layers"), list)
    return bool(section.get("name", base.get("name")) != base.get("name"))


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Ten times as fast as OmegaConf's, which counts where each trial gets a config.yaml."""

    def ignore_aliases(self, data: object) -> bool:
        return True


# OmegaConf reads 1e3 as a number, so as text it needs quotes.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
