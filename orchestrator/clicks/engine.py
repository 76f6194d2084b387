"""Registers `engine=paramserver`, without importing Ray until the engine is built."""

from orchestrator.clicks.layers import tables_of
from orchestrator.clicks.paramserver.settings import Settings
from orchestrator.clicks.task import Click
from orchestrator.data.dataset import Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.network import Network
from orchestrator.tasks.task import Task
from orchestrator.training.engine import ENGINES, Engine, Setup


@ENGINES.register("paramserver")
class ParamServerConfig(Settings):
    def check(self, network: Network, dataset: Dataset, task: Task) -> None:
        if not (isinstance(task, Click) and tables_of(network.module)):
            raise BadInput(
                "engine: paramserver trains click models with sparse tables, and this is not one. "
                "Use engine=local, or start from +exp=ctr."
            )

    def build(self, setup: Setup) -> Engine:
        from orchestrator.clicks.paramserver.engine import ParamServerEngine

        return ParamServerEngine(self, setup)
