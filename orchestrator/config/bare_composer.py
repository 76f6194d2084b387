"""Composes the config of a trainable that has no data, model or optimiser of the product's."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.config.composer import Composed, Composer
from orchestrator.config.overrides import Override
from orchestrator.config.trial import TrialConfig
from orchestrator.trees import Tree, merged


class BareComposer(Composer):
    """Begins with the keys that every run has, and an empty section of the trainable's own."""

    def __init__(self, section: str, config_dirs: Sequence[Path]) -> None:
        super().__init__(config_dirs)
        self._section, self._groups = section, {"exp"}

    def _root(self, overrides: Sequence[Override]) -> Composed:
        # Only what the user gives under `sweep` counts as chosen.
        shared: Tree = TrialConfig(name=self._section).to_tree() | {"sweep": {}, self._section: {}}
        # That primary config is empty, so this is the experiment alone.
        tree, choices = self._files("reload", overrides)
        return Composed(merged(shared, tree), choices)
