"""Asks each node of a cluster whether it reaches the output folder and the data."""

import os
from collections.abc import Callable

from orchestrator.config.trial import TrialConfig, is_path_key
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.launch.survey import Survey
from orchestrator.store.lookup import Store
from orchestrator.store.probe import probe_file, unreachable

_PATIENCE_SECONDS = 120
_LISTED_NODES = 5


def require_reach(config: TrialConfig) -> None:
    store = Store.at(config.output_dir)
    with probe_file(store) as probe:
        survey = Survey(unreachable, store, probe, _data_paths(config))
        answers = survey.answers(_PATIENCE_SECONDS)
    faults = {a.node_name: a.value or repr(a.error) for a in answers if a.value or a.error}
    silence = f"no answer in {_PATIENCE_SECONDS} s. A mount may hang."
    if faults := faults | dict.fromkeys(survey.give_up(), silence):
        lines = [f"  {node}: {fault}" for node, fault in faults.items()]
        raise BadInput(
            f"{len(faults)} of {len(survey.asked)} node(s) cannot reach what a trial needs:\n"
            + "\n".join(lines[:_LISTED_NODES])
            + "\nEvery node needs output_dir (a shared folder at the same path, or s3:// with "
            "credentials of its own) and the data."
        )


class DataWatch:
    """A node that joins without the data would fail trial after trial, faster than others train."""

    def __init__(self, config: TrialConfig) -> None:
        paths = _data_paths(config)
        self._survey = Survey(_unreadable(), paths) if paths else None

    def check(self) -> None:
        for answer in self._survey.answers(0) if self._survey else ():
            if answer.value:
                raise OrchestratorError(
                    f"data: node {answer.node_name} cannot read {answer.value[0]}. Every node "
                    "needs the data at the same path. Put it there, then `resume`."
                )


def _unreadable() -> Callable[[list[str]], list[str]]:
    """A nested function needs no import there, so it answers before a worker has started."""
    return lambda paths: [path for path in paths if not os.access(path, os.R_OK)]


def _data_paths(config: TrialConfig) -> list[str]:
    data = config.to_tree().get("data", {})
    paths = [str(value) for key, value in data.items() if is_path_key(key) and value]
    return [path for path in paths if os.path.exists(path)]
