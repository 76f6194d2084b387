"""Registers `engine=paramserver`, without importing Ray until the engine is built."""

from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import ENGINES, Engine, Setup
from orchestrator.engines.paramserver.settings import Settings
from orchestrator.errors import BadInput
from orchestrator.nets.network import Network
from orchestrator.nets.slots import tables_of
from orchestrator.tasks.click import Click
from orchestrator.tasks.task import Task


@ENGINES.register("paramserver")
class ParamServerConfig(Settings):
    def check(self, network: Network, dataset: Dataset, task: Task) -> None:
        if not (isinstance(task, Click) and tables_of(network.module)):
            raise BadInput(
                "engine: paramserver trains click models with sparse tables, and this is not one. "
                "Use engine=local, or start from +exp=ctr."
            )

    def build(self, setup: Setup) -> Engine:
        from orchestrator.engines.paramserver.engine import ParamServerEngine

        return ParamServerEngine(self, setup)
