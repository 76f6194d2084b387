"""What the user asked for: overrides and config folders, composed on demand."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.api.results import model_checkpoint
from orchestrator.config.composer import OPERATIONAL_KEYS, Composer
from orchestrator.config.interpolation import resolve
from orchestrator.config.overrides import Override
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput, nearest
from orchestrator.redact import MASK
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import Tuning
from orchestrator.store.lookup import Store, run_of
from orchestrator.tracking.target import Target
from orchestrator.trainables import trainable_asked_for, trainable_of
from orchestrator.trainables.interface import Trainable
from orchestrator.trees import Tree, flatten
from orchestrator.usercode.bundle import Code

_LOCATION_KEYS = ("output_dir", "reload", "tracking")
# A single run does what these sweep keys say, whatever their values.
_MET = ("fuse", "max_concurrent")


@dataclass(frozen=True)
class Request:
    # As typed on the command line, or as values by dotted key.
    given: Sequence[str | Tree] = ()
    config_dirs: Sequence[Path] = ()
    # Recorded with the run.
    command: Sequence[str] = ()
    # More to sweep over, as under `sweep.space`.
    space: Tree = field(default_factory=dict)
    # A stored run's config, which takes the place of the defaults, and its trusted code.
    saved: Tree | None = None
    code: Code | None = None
    # What went into finding its settings.
    tuning: Tuning | None = None

    @cached_property
    def trainable(self) -> Trainable:
        """As far as that is known before the config is composed."""
        if self.saved:
            return trainable_of(self.saved)
        return trainable_asked_for(self.given, self.config_dirs)

    @cached_property
    def composer(self) -> Composer:
        return self.trainable.composer(self.config_dirs)

    @cached_property
    def overrides(self) -> list[Override]:
        composer = self.composer
        added = {key.lstrip("+"): "++" for key in self.space if key.startswith("+")}
        swept = [
            Override(d.key, d.describe(), added.get(d.key, ""), d.is_group, dimension=d)
            for d in composer.parse_space(self.space)
        ]
        return [*composer.parse(self.given), *swept]

    @property
    def fixed(self) -> list[Override]:
        return [override for override in self.overrides if override.dimension is None]

    def tree(self, extra: Sequence[Override] = ()) -> Tree:
        """The unresolved config, without the overrides that sweep."""
        overrides = [*self.fixed, *extra]
        if self.saved:
            return self.composer.compose(overrides, self.saved)
        location = self._location(overrides)
        if location["reload"] is None:
            return self.composer.compose(overrides)
        checkpoint = model_checkpoint(_store(location).find(str(location["reload"])))
        tree = self.composer.compose(overrides, _reload_base(checkpoint))
        keeps_name = tree["eval_only"] or any(override.key == "name" for override in overrides)
        if tree["name"] == checkpoint.manifest.config.get("name") and not keeps_name:
            tree["name"] = _name_after(tree["name"])
        return {**tree, "reload": str(checkpoint.path)}

    def single_tree(self) -> Tree:
        for override in self.overrides:
            if override.dimension:
                raise BadInput(
                    f"{override.key}={override.value} is several values. Add -m to sweep over "
                    "them, write [a,b] for a list, or quote text that has commas."
                )
        return self.tree()

    def require_no_sweep_keys(self) -> None:
        defaults = SweepConfig().model_dump()
        for override in self.overrides:
            for key, value in flatten(override.value, override.key).items():
                section, _, name = key.partition(".")
                if section == "sweep" and value != defaults.get(name, {}) and name not in _MET:
                    raise BadInput(f"{key}: only a sweep reads it, and this is one run. Add -m.")

    def store(self) -> Store:
        return _store(self._location(self.fixed))

    def target(self) -> Target:
        location = self._location(self.fixed)
        return Target.of(_store(location).path, (location["tracking"] or {}).get("uri"))

    def model(self, reference: str, verb: str) -> Checkpoint:
        self.require_only_location(verb)
        return model_checkpoint(self.store().find(reference))

    def require_only_location(self, verb: str) -> None:
        """For verbs that read a store, where any other override would do nothing."""
        for override in self.overrides:
            root = override.key.split(".")[0]
            if override.dimension or not (override.is_group or root in (*OPERATIONAL_KEYS, "vars")):
                guess = nearest(override.key, ("output_dir", "tracking.uri"))
                raise BadInput(
                    f"{override.key}: `{verb}` has no use for it. "
                    + (f"Did you mean {guess}?" if guess else "It takes output_dir=DIR.")
                )

    def _location(self, overrides: Sequence[Override]) -> Tree:
        """Other overrides may make sense only on top of a saved config, which this finds."""
        roots = (*_LOCATION_KEYS, "vars", "name")
        relevant = [o for o in overrides if o.is_group or o.key.split(".")[0] in roots]
        # A saved config may be what defines a variable.
        relevant = [Override(o.key, o.value, o.prefix or "++", o.is_group) for o in relevant]
        tree = resolve(self.composer.compose(relevant), _LOCATION_KEYS)
        return dict.fromkeys(_LOCATION_KEYS) | tree


def _name_after(source: str) -> str:
    """A name stands for the newest run that has it, and the source is to keep its own."""
    stem, found, count = source.rpartition("-reloaded")
    if found and re.fullmatch(r"(-\d+)?", count):
        return f"{stem}-reloaded-{int(count[1:] or 1) + 1}"
    return f"{source}-reloaded"


def _store(location: Tree) -> Store:
    output_dir: Any = location["output_dir"]
    if type(output_dir) not in (str, int):
        raise BadInput(f"output_dir: should be the path of a folder, found {output_dir!r}.")
    return Store.at(str(output_dir))


def _reload_base(checkpoint: Checkpoint) -> Tree:
    """The saved config. Where it ran carries over only while the checkpoint lies in its store."""
    saved = checkpoint.manifest.config
    base = {k: v for k, v in saved.items() if k not in (*OPERATIONAL_KEYS, "reload", "eval_only")}
    if isinstance(train := base.get("train"), dict):
        base["train"] = train | {"reinit": [], "all_data": False}
    run = run_of(checkpoint)
    if run and run.output_dir:
        latest = run.record().config
        base |= {"output_dir": str(run.output_dir), "launcher": latest["launcher"]}
        base["tracking"] = {k: v for k, v in latest["tracking"].items() if MASK not in str(v)}
    return base
