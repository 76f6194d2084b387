"""A worker's traffic with the servers during one epoch."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import ray

from orchestrator.clicks.id_index import Ids
from orchestrator.clicks.paramserver.dense_server import Snapshot
from orchestrator.clicks.paramserver.settings import Settings
from orchestrator.clicks.paramserver.sparse_server import by_shard
from orchestrator.clicks.sparse_table import Floats, Update

_PUSH_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Servers:
    """Actor handles."""

    sparse: list[Any]
    dense: Any


@dataclass(frozen=True)
class Pull:
    """A request for rows that is under way."""

    ids: list[Ids]
    # For each shard: the positions of its ids in each table's, and its reply.
    positions: list[tuple[Any, ...]]
    replies: list[Any]


class Link:
    def __init__(self, servers: Servers, config: Settings, rank: int) -> None:
        self._servers, self._config, self._rank = servers, config, rank
        self._sparse_pushes: deque[list[Any]] = deque()
        self._dense_pushes: deque[list[Any]] = deque()
        self._dense: Snapshot | None = None
        self._refresh: Any = None

    def ask_for_rows(self, step: int, ids: list[Ids]) -> Pull:
        shards = self._servers.sparse
        positions = list(zip(*(by_shard(some, len(shards)) for some in ids), strict=True))
        replies = [
            shard.pull.remote(self._rank, step, [i[at] for i, at in zip(ids, own, strict=True)])
            for shard, own in zip(shards, positions, strict=True)
        ]
        return Pull(ids, positions, replies)

    def rows(self, pull: Pull) -> tuple[float, list[Floats]]:
        """The lowest floor among the shards, and each table's values."""
        floors, parts = zip(*self._get(pull.replies), strict=True)
        if len(parts) == 1:
            return floors[0], parts[0]
        tables = []
        for table, ids in enumerate(pull.ids):
            tables.append(np.empty((len(ids), parts[0][table].shape[1]), np.float32))
            for own, part in zip(pull.positions, parts, strict=True):
                tables[-1][own[table]] = part[table]
        return min(floors), tables

    def dense(self, step: int) -> Snapshot:
        """The newest weights that have arrived. It waits only if they are too stale for `step`."""
        server, config = self._servers.dense, self._config
        if self._refresh is not None and ray.wait([self._refresh], timeout=0)[0]:
            (arrived,), self._refresh = self._get([self._refresh]), None
            if self._dense is None or arrived.version > self._dense.version:
                self._dense = arrived
        if self._dense is None or self._dense.floor < step - config.staleness:
            (self._dense,) = self._get([server.pull.remote(step)])
        assert self._dense is not None
        if config.staleness and self._refresh is None:
            self._refresh = server.pull_at.remote(self._dense.version + config.dense_refresh)
        return self._dense

    def push_sparse(self, step: int, pull: Pull, updates: list[Update]) -> None:
        self._settle(self._sparse_pushes, self._config.max_sparse_pushes - 1)
        pushes = []
        for shard, own in zip(self._servers.sparse, pull.positions, strict=True):
            parts = [Update(*(x[at] for x in u)) for u, at in zip(updates, own, strict=True)]
            pushes.append(shard.push.remote(self._rank, step, parts))
        self._sparse_pushes.append(pushes)

    def push_dense(self, step: int, gradients: Floats, rate: float) -> None:
        self._settle(self._dense_pushes, self._config.max_dense_pushes - 1)
        push = self._servers.dense.push.remote(self._rank, step, gradients, rate)
        self._dense_pushes.append([push])

    def drain(self) -> None:
        self._settle(self._sparse_pushes, 0)
        self._settle(self._dense_pushes, 0)

    def _settle(self, pushes: deque[list[Any]], leave: int) -> None:
        while len(pushes) > leave:
            self._get(pushes[0])
            pushes.popleft()

    def _get(self, replies: list[Any]) -> list[Any]:
        """A reply may be waiting for a push that failed, whose error is then raised."""
        while True:
            with suppress(ray.exceptions.GetTimeoutError):
                return ray.get(replies, timeout=_PUSH_CHECK_SECONDS)
            for push in chain(*self._sparse_pushes, *self._dense_pushes):
                with suppress(ray.exceptions.GetTimeoutError):
                    ray.get(push, timeout=0)
