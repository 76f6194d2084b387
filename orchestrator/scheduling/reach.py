"""Asks each node of a cluster whether it reaches the output folder and the data."""

import os

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.config import RunConfig, is_path_key
from orchestrator.errors import BadInput
from orchestrator.store.lookup import Store
from orchestrator.store.probe import probe_file, unreachable

_PATIENCE_SECONDS = 120
_LISTED_NODES = 5


def require_reach(config: RunConfig) -> None:
    """Nodes that take no trial are not asked, and one that dies meanwhile is Ray's concern."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    ask = ray.remote(num_cpus=0, max_retries=0)(unreachable)
    store, data = Store.at(config.output_dir), config.data.to_tree()
    paths = [str(value) for key, value in data.items() if is_path_key(key) and value]
    expected = [path for path in paths if os.path.exists(path)]
    with probe_file(store) as probe:
        questions = {
            ask.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(store, probe, expected): node
            for node in nodes
        }
        ready, late = ray.wait([*questions], num_returns=len(questions), timeout=_PATIENCE_SECONDS)
    faults = dict.fromkeys(late, f"no answer in {_PATIENCE_SECONDS} s. A mount may hang.")
    for question in ready:
        try:
            if fault := ray.get(question):
                faults[question] = fault
        except ray.exceptions.RayTaskError as error:
            faults[question] = repr(error.cause)
        except ray.exceptions.RayError:
            continue
    for question in late:
        ray.cancel(question, force=True)
    if faults:
        lines = [f"  {_name(questions[question])}: {fault}" for question, fault in faults.items()]
        raise BadInput(
            f"{len(faults)} of {len(nodes)} node(s) cannot reach what a trial needs:\n"
            + "\n".join(lines[:_LISTED_NODES])
            + "\nEvery node needs output_dir (a shared folder at the same path, or s3:// with "
            "credentials of its own) and the data."
        )


def _name(node: dict[str, str]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
