"""What can be trained. Each module or folder here registers one `Trainable`."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from orchestrator.config.trial import TrialConfig
from orchestrator.schema import Registry
from orchestrator.trainables.interface import Trainable
from orchestrator.trees import Tree

# By the section of the config that chooses each.
TRAINABLES: Registry[Trainable] = Registry("trainable", __name__)
# It trains every config that has no other's section.
DEFAULT = "builtin"


def trainable_of(config: Tree | TrialConfig) -> Trainable:
    sections = config if isinstance(config, dict) else vars(config)
    trainables = _trainables()
    return trainables[next((key for key in trainables if sections.get(key) is not None), DEFAULT)]


def trainable_asked_for(given: Sequence[str | Tree], config_dirs: Sequence[Path]) -> Trainable:
    """The one that composes these overrides."""
    asked = [each for each in _trainables().values() if each.is_asked_for(given, config_dirs)]
    return max(asked, key=lambda each: each.TAKES_ANY_KEY, default=_trainables()[DEFAULT])


def parse_config(tree: Tree) -> TrialConfig:
    return trainable_of(tree).config_class().parse(tree)


@cache
def _trainables() -> dict[str, Trainable]:
    return {key: trainable(key) for key, trainable in TRAINABLES.classes().items()}
