"""From a resolved tree to the validated config of its kind of trial."""

from orchestrator.config.trial import TrialConfig
from orchestrator.trees import Tree


def parse_config(tree: Tree) -> TrialConfig:
    from orchestrator.config.run import RunConfig  # It imports PyTorch.

    return RunConfig.parse(tree)
