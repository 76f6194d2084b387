"""`model.hub` as the rest of the project sees it."""

import os
from pathlib import Path

from orchestrator.config.model import ModelSection
from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo
from orchestrator.nets.network import Network
from orchestrator.pretrained.export import export
from orchestrator.pretrained.model import HubModel
from orchestrator.pretrained.network import network_to_run, stored_network, with_new_head
from orchestrator.pretrained.pinning import pinned
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trees import Tree


class HubSection(HubModel, ModelSection):
    @classmethod
    def names_path(cls, name: object, base: str) -> bool:
        if type(name) not in (str, int) or name == "":
            return False
        return str(name).startswith((".", "~")) or os.path.exists(os.path.join(base, str(name)))

    @classmethod
    def pinned(cls, tree: Tree) -> Tree:
        return pinned(tree)

    def check(self, run: RunConfig) -> None:
        if not run.engine.EXTENDED:
            raise ValueError(f"engine={run.engine.name} cannot train model.hub. Use engine=local.")

    def network_to_run(self, run: RunConfig, info: DataInfo, start: Checkpoint | None) -> Network:
        return network_to_run(run, info, start)

    def tuned(self, run: RunConfig, network: Network) -> RunConfig:
        return with_new_head(run, network)

    def stored_network(self, info: DataInfo, checkpoint: Checkpoint) -> Network:
        return stored_network(self, info, checkpoint)

    @classmethod
    def export(
        cls, checkpoint: Checkpoint, output: Path, format: str, surgery: list[str], limit: float
    ) -> dict[str, float] | None:
        return export(checkpoint, output, format, surgery, limit)
