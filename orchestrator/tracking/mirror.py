"""Brings MLflow up to date with a folder, adding only what it lacks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.store.files import files_below
from orchestrator.store.folders import Folder, TrackingLink
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath, local_copy
from orchestrator.store.sweeps import SweepFolder

from orchestrator.tracking.connection import connect  # isort: skip  (first: it quiets MLflow)
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.failures import UploadFailed, was_refused
from orchestrator.tracking.finding import Finder
from orchestrator.tracking.target import Target
from orchestrator.tracking.view import View, view_of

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


@dataclass
class _Logged:
    """What MLflow is known to have for one run."""

    run_id: str
    status: str
    artifact_uri: str
    may_have_duplicates: bool
    params: dict[str, str]
    tags: dict[str, str]
    last_epoch: int
    # The name, step and value of each metric's last point, when the run was found.
    latest: set[tuple[str, int, float]]
    artifacts: dict[str, int] = field(default_factory=dict)


class Mirror:
    def __init__(
        self,
        target: Target,
        notify: Callable[[str], None],
        on_stale: Callable[[Folder], None] = lambda folder: None,
    ) -> None:
        """`on_stale` gets the other folders that turn out to need a `sync`."""
        self._target, self._on_stale = target, on_stale
        self._client = connect(target)
        self._bulk = BulkWriter.open(target.sqlite_file)
        self._finder = Finder(self._client, target, notify)
        self._logged: dict[AnyPath, _Logged] = {}

    def sync(self, folder: Stored, live: bool, new: bool = False) -> None:
        """`live` says that a driver is at work; `new` that MLflow cannot know the folder yet."""
        view = view_of(folder)
        status = view.outcome.status if view.outcome else "running" if live else "interrupted"
        try:
            self._update(folder, view, status, new)
        except MlflowException as error:
            if not was_refused(error):
                raise
            # Someone may have deleted the run or its experiment.
            self._logged.clear()
            self._finder.forget_experiments()
            self._update(folder, view, status, new=False)

    def _update(self, folder: Stored, view: View, status: str, new: bool) -> None:
        tags = view.tags | {_STATUS_TAG: status}
        if folder.owner.path != folder.path:
            tags["mlflow.parentRunId"] = self._parent_id(SweepFolder(folder.owner.path))
        # Put back only on success: after a failure, MLflow is asked what it has.
        logged = self._logged.pop(folder.path, None) or self._open(folder, view, tags, new)
        self._log(logged, view, tags)
        try:
            self._upload(logged, folder)
        finally:
            self._set_status(logged, view, _MLFLOW_STATUS[status])
        if status != "running" and logged.may_have_duplicates:
            experiment = self._finder.experiment_id(view.experiment)
            self._finder.delete_empty_duplicates(folder, experiment, kept=logged.run_id)
        if view.outcome:
            self._link(folder, logged.run_id, settled=view.outcome.time)
        else:
            self._logged[folder.path] = logged

    def _open(self, folder: Stored, view: View, tags: dict[str, str], new: bool) -> _Logged:
        """Finds the folder's run, or creates it."""
        experiment = self._finder.experiment_id(view.experiment)
        link = TrackingLink.read_if_present(folder.path)
        new = new and link is None
        run = None if new else self._finder.run(folder, experiment)
        if run is None:
            started = _milliseconds(view.record.created)
            run = self._client.create_run(experiment, started, tags, view.name)
        run_id, data = run.info.run_id, run.data
        is_linked = link is not None and link.run_id == run_id
        if not is_linked and not (new and view.outcome):
            self._link(folder, run_id)
            if isinstance(folder, SweepFolder) and not new:
                # Its trials, too, were deleted, lost or kept in another store.
                for stale in (folder, *folder.trials()):
                    self._on_stale(stale)
        history = self._client.get_metric_history(run_id, "train_loss") if data.metrics else []
        return _Logged(
            run_id,
            run.info.status,
            run.info.artifact_uri,
            may_have_duplicates=not new and not (is_linked and link and link.settled),
            params=dict(data.params),
            tags=dict(data.tags),
            last_epoch=max((point.step for point in history), default=0),
            latest={(point.key, point.step, point.value) for point in data.to_proto().metrics},
        )

    def _link(self, folder: Stored, run_id: str, settled: float | None = None) -> None:
        TrackingLink(run_id=run_id, settled=settled, view=self._target.view).write(folder.path)

    def _parent_id(self, sweep: SweepFolder) -> str:
        if sweep.path not in self._logged:
            view = view_of(sweep)
            self._logged[sweep.path] = self._open(sweep, view, view.tags, new=False)
        return self._logged[sweep.path].run_id

    def _set_status(self, logged: _Logged, view: View, wanted: str) -> None:
        if logged.status == wanted:
            return
        if wanted == "RUNNING":
            self._client.update_run(logged.run_id, status=wanted)
        else:
            ended = view.outcome.time if view.outcome else time.time()
            self._client.set_terminated(logged.run_id, wanted, _milliseconds(ended))
        logged.status = wanted

    def _log(self, logged: _Logged, view: View, own_tags: dict[str, str]) -> None:
        params = {key: value for key, value in view.params.items() if key not in logged.params}
        # A param can never change, so a later value (train.epochs, say) becomes a tag.
        changed = {
            f"changed.{key}": value
            for key, value in view.params.items()
            if logged.params.get(key, value) != value or f"changed.{key}" in logged.tags
        }
        wanted = own_tags | changed
        tags = {key: value for key, value in wanted.items() if logged.tags.get(key) != value}
        # `train_loss` marks an epoch as logged, so it goes last. A batch that is sent again after
        # a crash is harmless, since every point has a stored time and MLflow drops exact repeats.
        fresh = [point for point in view.epochs if point.epoch > logged.last_epoch]
        due = sorted(fresh, key=lambda p: (p.epoch, p.name == "train_loss"))
        # What is resumed with nothing left to do ends again, at another time.
        due += [p for p in view.summary if (p.name, p.step, p.value) not in logged.latest]
        rows = [Metric(p.name, p.value, _milliseconds(p.time), p.step) for p in due]
        if self._bulk and not logged.params:
            self._bulk.fill(logged.run_id, params, rows)
            logged.params, params, rows = params, {}, []
        if rows or params or tags:
            entities = [Param(*p) for p in params.items()], [RunTag(*t) for t in tags.items()]
            self._client.log_batch(logged.run_id, rows, *entities, synchronous=True)
        for key in _UNTIL_REOPENED & logged.tags.keys() - wanted.keys():
            self._client.delete_tag(logged.run_id, key)
            del logged.tags[key]
        logged.params |= params
        logged.tags |= tags
        logged.last_epoch = max([logged.last_epoch, *(point.epoch for point in view.epochs[-1:])])

    def _upload(self, logged: _Logged, folder: Stored) -> None:
        for name, path in files_below(folder.artifacts).items():
            if logged.artifacts.get(name) != (changed := path.stat().st_mtime_ns):
                try:
                    # The client's own call would first read the whole run back, to learn this URI.
                    repository = get_artifact_repository(
                        logged.artifact_uri, self._client.tracking_uri
                    )
                    with local_copy(path) as file:
                        repository.log_artifact(str(file), name.rpartition("/")[0] or None)
                except Exception as error:
                    raise UploadFailed(name) from error
                logged.artifacts[name] = changed


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
