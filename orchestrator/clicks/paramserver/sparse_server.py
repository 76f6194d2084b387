"""One shard of every sparse table. This process never imports PyTorch."""

import numpy as np

from orchestrator.clicks.id_index import Ids, Rows
from orchestrator.clicks.paramserver.clock import Clock, EpochPlan
from orchestrator.clicks.sparse_table import Floats, SparseTable, TableSpec, Update
from orchestrator.data.hashing import mix


def by_shard(ids: Ids, shards: int) -> list[Rows | slice]:
    """For each shard, where in `ids` its own are."""
    if shards == 1:
        return [slice(None)]
    owners = mix(ids) % np.uint64(shards)
    return [np.flatnonzero(owners == shard) for shard in range(shards)]


class SparseServer:
    """Arguments and results that are lists have an entry for each table."""

    def __init__(self, specs: list[TableSpec]) -> None:
        self._tables = [SparseTable(spec) for spec in specs]
        # The rows of each pull, by worker and step, so that its push needs no ids.
        self._pulled: dict[tuple[int, int], list[Rows]] = {}

    async def begin_epoch(self, plan: EpochPlan) -> None:
        self._clock = Clock(plan)

    async def pull(self, rank: int, step: int, ids: list[Ids]) -> tuple[float, list[Floats]]:
        """The clock's floor, and the ids' values."""
        await self._clock.pull(step)
        rows = self._pulled[rank, step] = list(map(SparseTable.find_or_create, self._tables, ids))
        return self._clock.floor, list(map(SparseTable.read, self._tables, rows))

    async def push(self, rank: int, step: int, updates: list[Update]) -> None:
        async with self._clock.push(rank, step):
            pulled = self._pulled.pop((rank, step))
            for table, rows, update in zip(self._tables, pulled, updates, strict=True):
                table.apply(rows, update)

    async def end_epoch(self) -> list[int]:
        """How many rows remain."""
        for table in self._tables:
            table.end_epoch()
        return list(map(len, self._tables))

    async def export(self, table: int, rows: range) -> tuple[Ids, Floats]:
        return self._tables[table].export(np.arange(rows.start, rows.stop))

    async def extend(self, table: int, ids: Ids, records: Floats) -> None:
        self._tables[table].extend(ids, records)
