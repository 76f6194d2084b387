"""What can train a run: one module for each `trial.loop.Kind`."""

from orchestrator.config.trial import TrialConfig
from orchestrator.trees import Tree
from orchestrator.trial.loop import Kind


def kind_of(config: Tree) -> type[Kind]:
    """Imports only that one, so that a kind which needs no PyTorch does not wait for it."""
    if config.get("command") is not None:
        from orchestrator.trial.kinds.command import Command

        return Command
    if config.get("trainer"):
        from orchestrator.trial.kinds.function import Function

        return Function
    from orchestrator.trial.kinds.builtin import BuiltIn

    return BuiltIn


def parse_config(tree: Tree) -> TrialConfig:
    return kind_of(tree).CONFIG.parse(tree)
