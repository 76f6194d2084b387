"""The config of the parameter-server engine, whose code needs Ray and so lives elsewhere."""

from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import ENGINES, Engine, EngineConfig, Setup
from orchestrator.errors import BadInput
from orchestrator.nets.network import Network
from orchestrator.nets.slots import tables_of
from orchestrator.schema import Count, Natural, NonNegative, Positive
from orchestrator.tasks.click import Click
from orchestrator.tasks.task import Task


@ENGINES.register("paramserver")
class ParamServerConfig(EngineConfig):
    workers: Count = 2
    # The shards of each sparse table.
    servers: Count = 1
    # How many steps a worker may be ahead of the pushes that it sees. 0 is synchronous.
    staleness: Natural = 2
    # How many pushes, by all workers together, call for fresh dense weights.
    dense_refresh: Count = 1
    # How many steps' pushes a worker may have under way.
    max_sparse_pushes: Count = 4
    max_dense_pushes: Count = 4
    worker_cpus: Positive = 1.0
    server_cpus: NonNegative = 0.0

    def actors(self) -> list[float]:
        """The last is the dense server."""
        return [self.worker_cpus] * self.workers + [self.server_cpus] * (self.servers + 1)

    def check(self, network: Network, dataset: Dataset, task: Task) -> None:
        if not (isinstance(task, Click) and tables_of(network.module)):
            raise BadInput(
                "engine: paramserver trains click models with sparse tables, and this is not one. "
                "Use engine=local, or start from +exp=ctr."
            )

    def build(self, setup: Setup) -> Engine:
        from orchestrator.engines.paramserver.engine import ParamServerEngine

        return ParamServerEngine(self, setup)
