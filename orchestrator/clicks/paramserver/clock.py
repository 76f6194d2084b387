"""A server's record of an epoch, which makes pulls and pushes wait for their turn."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class EpochPlan:
    """Batch b of the epoch is step b // workers of worker b % workers."""

    epoch: int
    batches: int
    workers: int
    staleness: int

    def steps(self, rank: int) -> int:
        return len(range(rank, self.batches, self.workers))


class Clock:
    def __init__(self, plan: EpochPlan) -> None:
        self._plan = plan
        self._pushed, self._pulls = [0] * plan.workers, 0
        self._changed = asyncio.Event()

    @property
    def version(self) -> int:
        """How many pushes have been applied. A slow worker does not hold it back."""
        return sum(self._pushed)

    @property
    def floor(self) -> float:
        """Every push of every earlier step has been applied. Finished workers do not count."""
        busy = [done for rank, done in enumerate(self._pushed) if done < self._plan.steps(rank)]
        return min(busy, default=math.inf)

    async def pull(self, step: int) -> None:
        """Returns once a read for `step` would be within the staleness bound."""
        await self._until(lambda: self.floor >= step - self._plan.staleness)
        self._pulls += 1
        self._announce()

    async def reach(self, version: int) -> None:
        await self._until(lambda: self.version >= min(version, self._plan.batches))

    @asynccontextmanager
    async def push(self, rank: int, step: int) -> AsyncIterator[None]:
        """Ray may deliver calls in any order, and this puts them back in theirs."""
        await self._until(lambda: self._is_turn(rank, step))
        yield
        self._pushed[rank] += 1
        self._announce()

    def _is_turn(self, rank: int, step: int) -> bool:
        plan = self._plan
        if plan.staleness:
            return self._pushed[rank] == step
        # Synchronous: all workers read the same weights, and then push in the order of rank.
        all_have_read = self._pulls >= min((step + 1) * plan.workers, plan.batches)
        return all_have_read and self.version == step * plan.workers + rank

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
