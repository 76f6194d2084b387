"""Brings MLflow up to date with a folder, adding only what it lacks."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.places.place import Place, local_copy
from orchestrator.store.files import files_below
from orchestrator.store.folders import TrackingLink
from orchestrator.store.lookup import Stored
from orchestrator.store.sweeps import SweepFolder

from orchestrator.tracking.connection import connect  # isort: skip  (first: it quiets MLflow)
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.tracking.bulk import BulkWriter, Row
from orchestrator.tracking.target import Target
from orchestrator.tracking.view import ID_TAG, View, view_of

_MLFLOW_STATUS = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}
_STATUS_TAG = "orchestrator.status"
_UNTIL_REOPENED = {"orchestrator.reason"}
_POINTS_PER_CALL = 800


@dataclass
class _Shown:
    """What MLflow is known to have for one run."""

    run_id: str
    status: str
    artifact_uri: str
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    last_epoch: int = 0
    artifacts: dict[str, int] = field(default_factory=dict)


class Mirror:
    def __init__(self, target: Target, notify: Callable[[str], None]) -> None:
        self._target, self._notify = target, notify
        self._client = connect(target)
        self._bulk = BulkWriter.open(target.sqlite_file)
        self._experiments: dict[str, str] = {}
        self._shown: dict[Place, _Shown] = {}

    def sync(self, folder: Stored, live: bool, new: bool = False) -> None:
        """`live` says that a driver is at work; `new` that MLflow cannot know the folder yet."""
        view = view_of(folder)
        status = view.outcome.status if view.outcome else "running" if live else "interrupted"
        # Put back only on success: after a failure, MLflow is asked what it has.
        shown = self._shown.pop(folder.path, None) or self._find_or_create(
            folder, view, status, new
        )
        self._log(shown, view, status)
        self._upload(shown, folder)
        if shown.status != (wanted := _MLFLOW_STATUS[status]):
            if wanted == "RUNNING":
                self._client.update_run(shown.run_id, status=wanted)
            else:
                ended = view.outcome.time if view.outcome else time.time()
                self._client.set_terminated(shown.run_id, wanted, _milliseconds(ended))
            shown.status = wanted
        if view.outcome:
            link = TrackingLink(
                run_id=shown.run_id, settled=view.outcome.time, view=self._target.view
            )
            link.write(folder.path)
        else:
            self._shown[folder.path] = shown

    def experiment_id(self, name: str) -> str:
        if name not in self._experiments:
            self._experiments[name] = self._open_experiment(name)
        return self._experiments[name]

    def _open_experiment(self, name: str) -> str:
        """A deleted experiment keeps its name, and restoring it would bring its runs back."""
        for number in itertools.count(1):
            candidate = name if number == 1 else f"{name}-{number}"
            experiment = self._client.get_experiment_by_name(candidate)
            if experiment is None or experiment.lifecycle_stage == "active":
                break
        if candidate != name:
            self._notify(f"The MLflow experiment '{name}' was deleted. Using '{candidate}'.")
        if experiment:
            return str(experiment.experiment_id)
        root = self._target.artifact_root
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return self._client.create_experiment(candidate, root.as_uri() if root else None, tags)
        except MlflowException:
            if (raced := self._client.get_experiment_by_name(candidate)) is None:
                raise
            return str(raced.experiment_id)

    def _find_or_create(self, folder: Stored, view: View, status: str, new: bool) -> _Shown:
        experiment = self.experiment_id(view.experiment)
        run = None if new else self._find(folder, experiment)
        if run is None:
            tags = view.tags | {_STATUS_TAG: status}
            if folder.owner.path != folder.path:
                tags["mlflow.parentRunId"] = self._parent_id(SweepFolder(folder.owner.path))
            started = _milliseconds(view.record.created)
            run = self._client.create_run(experiment, started, tags, view.name)
        run_id, data = run.info.run_id, run.data
        if not view.outcome and folder.mlflow_run != run_id:
            TrackingLink(run_id=run_id, view=self._target.view).write(folder.path)
        logged = self._client.get_metric_history(run_id, "train_loss") if data.metrics else []
        last_epoch = max((point.step for point in logged), default=0)
        return _Shown(
            run_id,
            run.info.status,
            run.info.artifact_uri,
            dict(data.params),
            dict(data.tags),
            last_epoch,
        )

    def _parent_id(self, sweep: SweepFolder) -> str:
        if sweep.path not in self._shown:
            self._shown[sweep.path] = self._find_or_create(
                sweep, view_of(sweep), "running", new=False
            )
        return self._shown[sweep.path].run_id

    def _find(self, folder: Stored, experiment: str) -> Run | None:
        if run_id := folder.mlflow_run:
            try:
                run = self._client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        # A crash can come between creating the run and noting its id.
        own_id = folder.record().id
        if not own_id.isalnum():
            return None
        found = self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{own_id}'")
        return found[0] if found else None

    def _log(self, shown: _Shown, view: View, status: str) -> None:
        params = {key: value for key, value in view.params.items() if key not in shown.params}
        # A param can never change, so a later value (train.epochs, say) becomes a tag.
        changed = {
            f"changed.{key}": value
            for key, value in view.params.items()
            if shown.params.get(key, value) != value or f"changed.{key}" in shown.tags
        }
        wanted = view.tags | changed | {_STATUS_TAG: status}
        tags = {key: value for key, value in wanted.items() if shown.tags.get(key) != value}
        # `train_loss` marks an epoch as logged, so it goes last. A batch that is sent again after
        # a crash is harmless, since every point has a stored time and MLflow drops exact repeats.
        fresh = [point for point in view.epochs if point.epoch > shown.last_epoch]
        due = sorted(fresh, key=lambda p: (p.epoch, p.name == "train_loss")) + view.summary
        rows = [Row(p.name, p.value, _milliseconds(p.time), p.step) for p in due]
        if self._bulk and not shown.params:
            self._bulk.fill(shown.run_id, params, rows)
            shown.params, params, rows = params, {}, []
        for start in range(0, len(rows) or 1, _POINTS_PER_CALL):
            points, first = rows[start : start + _POINTS_PER_CALL], start == 0
            if points or (first and (params or tags)):
                self._client.log_batch(
                    shown.run_id,
                    [Metric(*row) for row in points],
                    [Param(*item) for item in params.items() if first],
                    [RunTag(*item) for item in tags.items() if first],
                    synchronous=True,
                )
        for key in _UNTIL_REOPENED & shown.tags.keys() - wanted.keys():
            self._client.delete_tag(shown.run_id, key)
            del shown.tags[key]
        shown.params |= params
        shown.tags |= tags
        shown.last_epoch = max([shown.last_epoch, *(point.epoch for point in view.epochs[-1:])])

    def _upload(self, shown: _Shown, folder: Stored) -> None:
        for name, path in files_below(folder.artifacts).items():
            if shown.artifacts.get(name) != (changed := path.stat().st_mtime_ns):
                # The client's own call would first read the whole run back, to learn this URI.
                repository = get_artifact_repository(shown.artifact_uri, self._target.uri)
                with local_copy(path) as file:
                    repository.log_artifact(str(file), name.rpartition("/")[0] or None)
                shown.artifacts[name] = changed


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
