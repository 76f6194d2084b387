"""The keys under `engine`, which the servers and workers read."""

from orchestrator.schema import Count, Natural, NonNegative, Positive, Processes
from orchestrator.training.engine import EngineConfig


class Settings(EngineConfig):
    workers: Processes = 2
    # The shards of each sparse table.
    servers: Processes = 1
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
