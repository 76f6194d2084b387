"""Searchers choose which configurations to train. Each module here registers one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from orchestrator.config.space import Point, Space
from orchestrator.schema import Registry
from orchestrator.sweeps.curves import Observation


@dataclass
class Search:
    """All that a proposal may depend on, so that a resume proposes the same."""

    space: Space
    seed: int
    # In the order in which they were proposed.
    observations: list[Observation] = field(default_factory=list)


class Searcher(ABC):
    # It reads the results, so it is asked for a point only when a worker is free.
    LEARNS: ClassVar[bool] = True
    # It proposes every point of the space, so all are checked first and there is no default limit.
    EXHAUSTIVE: ClassVar[bool] = False

    @abstractmethod
    def propose(self, search: Search) -> Iterator[Point]:
        """Points in order of preference. The first that is new is trained, and none ends it."""


SEARCHERS: Registry[Searcher] = Registry("search", __name__)
