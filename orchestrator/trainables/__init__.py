"""What can train a run: one module for each `trial.loop.Kind`."""

from orchestrator.config.trial import TrialConfig
from orchestrator.run.loop import Trainable
from orchestrator.trees import Tree


def trainable_of(config: Tree) -> type[Trainable]:
    """Imports only that one, so that a kind which needs no PyTorch does not wait for it."""
    if config.get("command") is not None:
        from orchestrator.trainables.script.trainable import Command

        return Command
    if config.get("trainer"):
        from orchestrator.trainables.function.trainable import Function

        return Function
    from orchestrator.trainables.builtin.trainable import BuiltIn

    return BuiltIn


def parse_config(tree: Tree) -> TrialConfig:
    return trainable_of(tree).CONFIG.parse(tree)
