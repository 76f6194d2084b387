"""Brings MLflow up to date with a folder, adding only what it lacks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.store.files import files_below
from orchestrator.store.folders import DIFF, Folder, TrackingLink
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trainables import trainable_of

from orchestrator.tracking.connection import connect  # isort: skip  (first: it quiets MLflow)
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.failures import UploadFailed, was_refused
from orchestrator.tracking.finding import Finder
from orchestrator.tracking.pages import SAVED_VIEW_TAG
from orchestrator.tracking.target import Target
from orchestrator.tracking.uploads import without_secrets
from orchestrator.tracking.view import (
    NAME_TAG,
    NOTE_MARK,
    NOTE_TAG,
    USER_TAG_PREFIX,
    MetricPoint,
    View,
    view_of,
)

_MLFLOW_STATUS = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}
_STATUS_TAG = "orchestrator.status"
# These go when the folder no longer has them.
_PASSING_TAGS = ("orchestrator.reason", "orchestrator.best_checkpoint", USER_TAG_PREFIX)
_FINAL_METRICS = ("test_", "best_")
_NO_POINT = (-1, math.inf)


@dataclass
class _Logged:
    """What MLflow is known to have for one run."""

    run_id: str
    experiment_id: str
    status: str
    end_time: int | None
    artifact_uri: str
    may_have_duplicates: bool
    params: dict[str, str]
    tags: dict[str, str]
    # The step and value of each metric's last point.
    latest: dict[str, tuple[int, float]]
    saved_view: str | None = None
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
        view = view_of(folder, live)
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
        if not trainable_of(view.record.config).SAVES_CHECKPOINTS and _was_rewritten(logged, view):
            typed = _typed_in_mlflow(self._client.get_run(logged.run_id).data.tags)
            self._client.delete_run(logged.run_id)
            logged = self._open(folder, view, tags | typed, new=False)
        self._log(logged, view, tags, _final_points(logged, view) if status != "running" else [])
        self._log_ranks(view)
        if view.saved_view and view.saved_view != logged.saved_view:
            key = SAVED_VIEW_TAG + view.record.id
            self._client.set_experiment_tag(logged.experiment_id, key, view.saved_view)
            logged.saved_view = view.saved_view
        try:
            self._upload(logged, folder, view)
        finally:
            self._set_status(logged, view, _MLFLOW_STATUS[status])
        if status != "running" and logged.may_have_duplicates:
            experiment = self._finder.experiment_id(view.experiment)
            self._finder.delete_empty_duplicates(folder, experiment, kept=logged.run_id)
        if view.outcome:
            self._link(folder, logged.run_id, logged.experiment_id, settled=view.outcome.time)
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
            run = self._client.create_run(experiment, started, tags, tags[NAME_TAG])
        run_id, data = run.info.run_id, run.data
        is_linked = link is not None and link.run_id == run_id
        if not is_linked and not (new and view.outcome):
            self._link(folder, run_id, run.info.experiment_id)
            if isinstance(folder, SweepFolder) and not new:
                # Its trials, too, were deleted, lost or kept in another store.
                for stale in (folder, *folder.trials()):
                    self._on_stale(stale)
        return _Logged(
            run_id,
            run.info.experiment_id,
            run.info.status,
            run.info.end_time,
            run.info.artifact_uri,
            may_have_duplicates=not new and not (is_linked and link and link.settled),
            params=dict(data.params),
            tags=dict(data.tags),
            latest={point.key: (point.step, point.value) for point in data.to_proto().metrics},
        )

    def _link(
        self, folder: Stored, run: str, experiment: str, settled: float | None = None
    ) -> None:
        view = self._target.view
        TrackingLink(run_id=run, experiment_id=experiment, settled=settled, view=view).write(
            folder.path
        )

    def _parent_id(self, sweep: SweepFolder) -> str:
        if sweep.path not in self._logged:
            view = view_of(sweep, live=True)
            self._logged[sweep.path] = self._open(sweep, view, view.tags, new=False)
        return self._logged[sweep.path].run_id

    def _set_status(self, logged: _Logged, view: View, wanted: str) -> None:
        # A resume can end before MLflow has seen it begin, and only the end time then changes.
        ended = _milliseconds(view.outcome.time) if view.outcome else None
        if logged.status == wanted and ended in (None, logged.end_time):
            return
        if wanted == "RUNNING":
            self._client.update_run(logged.run_id, status=wanted)
        else:
            self._client.set_terminated(logged.run_id, wanted, ended)
        logged.status = wanted

    def _log(
        self, logged: _Logged, view: View, own_tags: dict[str, str], final: list[MetricPoint]
    ) -> None:
        params = {key: value for key, value in view.params.items() if key not in logged.params}
        # A param can never change, so a later value (train.epochs, say) becomes a tag.
        changed = {
            f"changed.{key}": value
            for key, value in view.params.items()
            if logged.params.get(key, value) != value or f"changed.{key}" in logged.tags
        }
        wanted = own_tags | changed
        if (
            NOTE_MARK not in logged.tags.get(NOTE_TAG, NOTE_MARK)
            and "orchestrator.dir" in logged.tags
        ):
            del wanted[NOTE_TAG]
        tags = {key: value for key, value in wanted.items() if logged.tags.get(key) != value}
        # Each metric goes on after its last step, so a batch that a crash cut short is completed.
        due = [p for p in view.epochs if p.step > logged.latest.get(p.name, _NO_POINT)[0]] + final
        rows = _metrics(due)
        if self._bulk and not logged.params:
            self._bulk.add({logged.run_id: rows}, {logged.run_id: params})
            logged.params, params, rows = params, {}, []
        if rows or params or tags:
            entities = [Param(*p) for p in params.items()], [RunTag(*t) for t in tags.items()]
            self._client.log_batch(logged.run_id, rows, *entities, synchronous=True)
        for key in [k for k in logged.tags if k.startswith(_PASSING_TAGS) and k not in wanted]:
            self._client.delete_tag(logged.run_id, key)
            del logged.tags[key]
        logged.params |= params
        logged.tags |= tags
        logged.latest |= {point.name: (point.step, point.value) for point in due}

    def _log_ranks(self, view: View) -> None:
        rows = {}
        for trial, points in view.ranks.items():
            link = TrackingLink.read_if_present(trial.path)
            if link and link.view == self._target.view:
                rows[link.run_id] = _metrics(points)
        if self._bulk:
            self._bulk.add(rows)
            return
        for run_id, metrics in rows.items():
            try:
                self._client.log_batch(run_id, metrics, synchronous=True)
            except MlflowException as error:
                if not was_refused(error):  # If it was, someone has deleted this trial there.
                    raise

    def _upload(self, logged: _Logged, folder: Stored, view: View) -> None:
        files = files_below(folder.artifacts)
        if not (self._target.sqlite_file or view.record.config["tracking"].get("diff")):
            files.pop(DIFF, None)
        for name, path in files.items():
            if logged.artifacts.get(name) != (changed := path.stat().st_mtime_ns):
                try:
                    # The client's own call would first read the whole run back, to learn this URI.
                    repository = get_artifact_repository(
                        logged.artifact_uri, self._client.tracking_uri
                    )
                    with without_secrets(path) as file:
                        repository.log_artifact(str(file), name.rpartition("/")[0] or None)
                except Exception as error:
                    raise UploadFailed(name) from error
                logged.artifacts[name] = changed


def _typed_in_mlflow(tags: dict[str, str]) -> dict[str, str]:
    """A note and tags that the folder cannot give again."""
    kept = {k: v for k, v in tags.items() if not k.startswith(("mlflow.", "orchestrator."))}
    is_typed = NOTE_MARK not in tags.get(NOTE_TAG, NOTE_MARK)
    return kept | ({NOTE_TAG: tags[NOTE_TAG]} if is_typed else {})


def _was_rewritten(logged: _Logged, view: View) -> bool:
    """A run that starts over reports again, and MLflow cannot forget a point."""
    points = {(point.name, point.step, repr(float(point.value))) for point in view.epochs}
    names = {point.name for point in view.epochs} - {point.name for point in view.summary}
    return any(
        (name, step, repr(float(value))) not in points
        for name, (step, value) in logged.latest.items()
        if name in names
    )


def _final_points(logged: _Logged, view: View) -> list[MetricPoint]:
    """MLflow shows the point with the highest step, and cannot forget one.

    So a score from before a resume that holds no longer, as after a failure, is ended with NaN.
    """
    ended = view.outcome.time if view.outcome else time.time()
    current = {point.name for point in (*view.summary, *view.epochs)}
    outdated = [
        MetricPoint(name, math.nan, step, ended)
        for name, (step, _) in logged.latest.items()
        if name.startswith(_FINAL_METRICS) and name not in current
    ]
    due = []
    for point in (*view.summary, *outdated):
        step, value = logged.latest.get(point.name, _NO_POINT)
        # What is resumed with nothing left to do ends again, at another time.
        if step < point.step or repr(float(value)) != repr(float(point.value)):
            due.append(point._replace(step=max(step, point.step)))
    return due


def _metrics(points: list[MetricPoint]) -> list[Metric]:
    return [Metric(p.name, p.value, _milliseconds(p.time), p.step) for p in points]


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
