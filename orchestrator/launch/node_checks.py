"""Checks that each node of a cluster has this orchestrator, the output folder and the data."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.config.trial import TrialConfig, is_path_key
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.store.files import write_synced
from orchestrator.store.folders import new_id
from orchestrator.store.locks import mark_if_mounted
from orchestrator.store.lookup import Store
from orchestrator.store.outages import impatient
from orchestrator.store.paths import AnyPath

_INSTALLATION_SECONDS, _ACCESS_SECONDS = 60, 120
_LISTED_NODES = 5
# What Ray raises when a node, or the worker on it, dies before it can answer.
_NO_ANSWER = (
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.RuntimeEnvSetupError,
)
# The ids of the nodes whose installation has passed, for this process's later commands.
_approved: set[str] = set()


class _Answer(NamedTuple):
    node: dict[str, Any]
    value: Any = None
    # What the question raised there.
    error: BaseException | None = None


class _NodeQuery:
    """Runs a function once on each node that takes work."""

    def __init__(self, question: Callable[..., Any], *arguments: Any) -> None:
        self._task = ray.remote(num_cpus=0, max_retries=0)(question)
        self._arguments = arguments
        self._awaited: dict[Any, dict[str, Any]] = {}
        self.asked: set[str] = set()

    def answers(self, seconds: float, skip: Collection[str] = ()) -> list[_Answer]:
        """Asks the nodes that are new, and waits that long. A node that dies gives no answer."""
        for node in ray.nodes():
            is_new = node["NodeID"] not in self.asked and node["NodeID"] not in skip
            if is_new and node["Alive"] and node["Resources"].get("CPU"):
                self.asked.add(node["NodeID"])
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                call = self._task.options(scheduling_strategy=there).remote(*self._arguments)
                self._awaited[call] = node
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

    def _answer(self, call: Any) -> _Answer | None:
        node = self._awaited.pop(call)
        try:
            return _Answer(node, ray.get(call))
        except ray.exceptions.RayTaskError as error:
            return _Answer(node, error=error.cause)
        except _NO_ANSWER:
            return None


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"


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


_ours = cache(_describer())


class InstallationCheck:
    def __init__(self) -> None:
        self._query = _NodeQuery(_describer())

    def check(self, wait: bool) -> None:
        """Asks the nodes that are new, and raises if an answer has come that differs."""
        faults = []
        for answer in self._query.answers(_INSTALLATION_SECONDS * wait, skip=_approved):
            if answer.value == _ours():
                _approved.add(answer.node["NodeID"])
            else:
                theirs = answer.value or f"an orchestrator that raises {answer.error!r}"
                faults.append(f"node {_name(answer.node)} has {theirs}")
        if faults:
            listed, unlisted = sorted(faults)[:_LISTED_NODES], len(faults) - _LISTED_NODES
            more = f", and {unlisted} more differ" * (unlisted > 0)
            raise BadInput(
                f"cluster: {'; '.join(listed)}{more}, but this command is {_ours()}. "
                "Install the same on every node, in the Python that runs `ray start`."
            )


def require_access(config: TrialConfig) -> None:
    store = Store.at(config.output_dir)
    store.path.mkdir(parents=True, exist_ok=True)
    # A folder of the same name on another disk would not have this file.
    write_synced(probe := store.path / f".probe-{new_id()}", b"?")
    try:
        query = _NodeQuery(_access_fault, store, probe, _data_paths(config))
        answers = query.answers(_ACCESS_SECONDS)
    finally:
        # After an outage, one byte that is left behind must not hide the real error.
        with suppress(OSError), impatient():
            probe.unlink()
    faults = {_name(a.node): a.value or repr(a.error) for a in answers if a.value or a.error}
    silence = f"no answer in {_ACCESS_SECONDS} s. A mount may hang."
    if faults := faults | dict.fromkeys(query.give_up(), silence):
        lines = [f"  {node}: {fault}" for node, fault in faults.items()]
        raise BadInput(
            f"{len(faults)} of {len(query.asked)} node(s) cannot reach what a trial needs:\n"
            + "\n".join(lines[:_LISTED_NODES])
            + "\nEvery node needs output_dir (a shared folder at the same path, or s3:// with "
            "credentials of its own) and the data."
        )


def _access_fault(store: Store, probe: AnyPath, data_paths: list[str]) -> str | None:
    """Runs on the node, and says what is wrong there."""
    try:
        with impatient():
            probe.read_bytes()
        store.require_writable()
        mark_if_mounted(store.path)
    except FileNotFoundError:
        return f"output_dir: it does not see the driver's {store.path}."
    except OSError as error:
        return f"output_dir: {str(error).replace(str(probe), str(store.path))}"
    except BadInput as error:
        return str(error)
    missing = _unreadable()(data_paths)
    return f"data: it cannot read {missing[0]}." if missing else None


class DataCheck(_NodeQuery):
    """A node that joins without the data would fail trial after trial, faster than others train."""

    def __init__(self, config: TrialConfig) -> None:
        super().__init__(_unreadable(), _data_paths(config))

    def check(self) -> None:
        for answer in self.answers(0) if any(self._arguments) else ():
            if answer.value:
                raise OrchestratorError(
                    f"data: node {_name(answer.node)} cannot read {answer.value[0]}. Every node "
                    "needs the data at the same path. Put it there, then `resume`."
                )


def _unreadable() -> Callable[[list[str]], list[str]]:
    """A nested function needs no import there, so it answers before a worker has started."""
    return lambda paths: [path for path in paths if not os.access(path, os.R_OK)]


def _data_paths(config: TrialConfig) -> list[str]:
    data = config.to_tree().get("data", {})
    paths = [str(value) for key, value in data.items() if is_path_key(key) and value]
    return [path for path in paths if os.path.exists(path)]
