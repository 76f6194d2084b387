"""Finds the MLflow experiment and run that belong to a folder."""

import itertools
from collections.abc import Callable

from orchestrator.store.lookup import Stored

from orchestrator.tracking.connection import MlflowClient  # isort: skip  (first: it quiets MLflow)
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from orchestrator.tracking.target import Target
from orchestrator.tracking.view import ID_TAG


class Finder:
    def __init__(self, client: MlflowClient, target: Target, notify: Callable[[str], None]) -> None:
        self._client, self._target, self._notify = client, target, notify
        self._experiments: dict[str, str] = {}
        self._announced: set[str] = set()

    def experiment_id(self, name: str) -> str:
        if name not in self._experiments:
            self._experiments[name] = self._open_experiment(name)
        return self._experiments[name]

    def forget_experiments(self) -> None:
        self._experiments.clear()

    def run(self, folder: Stored, experiment_id: str) -> Run | None:
        if run_id := folder.mlflow_run:
            try:
                run = self._client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        # A crash can come between creating the run and noting its id.
        found = self._runs_with_id(folder, experiment_id)
        return max(found, key=lambda run: len(run.data.params), default=None)

    def delete_empty_duplicates(self, folder: Stored, experiment_id: str, kept: str) -> None:
        """A server can act on a request to create a run long after its sender has given up."""
        for run in self._runs_with_id(folder, experiment_id):
            if run.info.run_id != kept and not run.data.params and not run.data.metrics:
                self._client.delete_run(run.info.run_id)

    def _runs_with_id(self, folder: Stored, experiment_id: str) -> list[Run]:
        own_id = folder.record().id
        if not own_id.isalnum():
            return []
        return list(self._client.search_runs([experiment_id], f"tags.`{ID_TAG}` = '{own_id}'"))

    def _open_experiment(self, name: str) -> str:
        """A deleted experiment keeps its name, and restoring it would bring its runs back."""
        for number in itertools.count(1):
            candidate = name if number == 1 else f"{name}-{number}"
            experiment = self._client.get_experiment_by_name(candidate)
            if experiment is None or experiment.lifecycle_stage == "active":
                break
        if candidate != name and candidate not in self._announced:
            self._announced.add(candidate)
            self._notify(f"The MLflow experiment '{name}' was deleted. Using '{candidate}'.")
        root = self._target.artifact_root
        if experiment:
            return str(experiment.experiment_id)
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return self._client.create_experiment(candidate, root.as_uri() if root else None, tags)
        except MlflowException:
            if (raced := self._client.get_experiment_by_name(candidate)) is None:
                raise
            return str(raced.experiment_id)
