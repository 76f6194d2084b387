"""Puts one question to each node of a cluster that takes work."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class Answer:
    node_id: str
    node_name: str
    value: Any = None
    # What the question raised there.
    error: BaseException | None = None


class Survey:
    def __init__(self, question: Callable[..., Any], *arguments: Any) -> None:
        self._task = ray.remote(num_cpus=0, max_retries=0)(question)
        self._arguments = arguments
        self._awaited: dict[Any, dict[str, Any]] = {}
        self.asked: set[str] = set()

    def answers(self, seconds: float, skip: Collection[str] = ()) -> list[Answer]:
        """Asks the nodes that are new, and waits that long. A node that dies gives no answer."""
        for node in ray.nodes():
            is_new = node["NodeID"] not in self.asked and node["NodeID"] not in skip
            if is_new and node["Alive"] and node["Resources"].get("CPU"):
                self._ask(node)
        if not self._awaited:
            return []
        ready, _ = ray.wait([*self._awaited], num_returns=len(self._awaited), timeout=seconds)
        return [answer for answer in map(self._answer, ready) if answer]

    def give_up(self) -> list[str]:
        """Names the nodes that have not answered."""
        silent, self._awaited = self._awaited, {}
        for call in silent:
            ray.cancel(call, force=True)
        return [_name(node) for node in silent.values()]

    def _ask(self, node: dict[str, Any]) -> None:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self.asked.add(node["NodeID"])
        self._awaited[self._task.options(scheduling_strategy=there).remote(*self._arguments)] = node

    def _answer(self, call: Any) -> Answer | None:
        node = self._awaited.pop(call)
        try:
            return Answer(node["NodeID"], _name(node), ray.get(call))
        except ray.exceptions.RayTaskError as error:
            return Answer(node["NodeID"], _name(node), error=error.cause)
        except ray.exceptions.RayError:
            return None


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
