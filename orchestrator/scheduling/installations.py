"""Checks that the nodes of a cluster have the same orchestrator as the driver."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.errors import BadInput

_PATIENCE_SECONDS = 60
# The ids of the nodes that have passed, for this process's later commands.
_approved: set[str] = set()


def _describer() -> Callable[[], str]:
    """Ray sends a nested function as code, so it runs where this package is missing."""

    def describe() -> str:
        import hashlib
        import importlib
        from pathlib import Path

        try:
            orchestrator = importlib.import_module("orchestrator")
        except ImportError:
            return "no orchestrator"
        # Two commits can carry the same version number.
        root = Path(getattr(orchestrator, "__file__", None) or "/missing/__init__.py").parent
        digest = hashlib.sha256()
        for path in sorted(root.rglob("[!.]*.py")):
            digest.update(path.read_bytes())
        version = getattr(orchestrator, "__version__", "of no version")
        return f"orchestrator {version} (sources {digest.hexdigest()[:8]})"

    return describe


@cache
def _ours() -> str:
    return _describer()()


class Installations:
    def __init__(self) -> None:
        self._asked: set[str] = set()
        self._awaited: dict[Any, dict[str, Any]] = {}

    def check(self, wait: bool) -> None:
        """Asks the nodes that are new, and raises if an answer has come that differs."""
        for node in ray.nodes():
            takes_work = node["Alive"] and node["Resources"].get("CPU")
            if takes_work and node["NodeID"] not in self._asked | _approved:
                self._ask(node)
        awaited, seconds = list(self._awaited), _PATIENCE_SECONDS * wait
        answers, _ = ray.wait(awaited, num_returns=len(awaited) or 1, timeout=seconds)
        if faults := sorted(filter(None, map(self._fault, answers))):
            more = f", and {len(faults) - 5} more differ" * (len(faults) > 5)
            raise BadInput(
                f"cluster: {'; '.join(faults[:5])}{more}, but this command is {_ours()}. "
                "Install the same on every node, in the Python that runs `ray start`."
            )

    def _ask(self, node: dict[str, Any]) -> None:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        task = ray.remote(num_cpus=0, max_retries=0)(_describer())
        self._asked.add(node["NodeID"])
        self._awaited[task.options(scheduling_strategy=there).remote()] = node

    def _fault(self, answer: Any) -> str | None:
        node = self._awaited.pop(answer)
        try:
            theirs = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            theirs = f"an orchestrator that raises {error.cause!r}"
        except ray.exceptions.RayError:  # The node has gone.
            return None
        if theirs != _ours():
            return f"node {node['NodeName']} ({node['NodeManagerHostname']}) has {theirs}"
        _approved.add(node["NodeID"])
        return None
