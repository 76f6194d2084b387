"""Brings MLflow up to date with a folder, adding only what it lacks."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import DamagedRecord
from orchestrator.run.stored import StoredRun
from orchestrator.store.files import files_below
from orchestrator.store.folders import DIFF, Folder, FolderOutcome, TrackingLink
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import LOG_FILE
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.analysis.leaderboard import fate
from orchestrator.trainables import trainable_of

from orchestrator.tracking.connection import connect, own_artifacts  # isort: skip  (quiets MLflow)
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.failures import UploadFailed, was_refused
from orchestrator.tracking.finding import Finder
from orchestrator.tracking.pages import SAVED_VIEW_TAG
from orchestrator.tracking.ranks import LiveRanks
from orchestrator.tracking.target import Target
from orchestrator.tracking.uploads import log_excerpt, without_secrets
from orchestrator.tracking.view import (
    NAME_TAG,
    NOTE_MARK,
    NOTE_TAG,
    STATUS_TAG,
    USER_TAG_PREFIX,
    MetricPoint,
    View,
    metric_points,
    view_of,
)

_MLFLOW_STATUS = {
    "running": "RUNNING",
    "waiting": "SCHEDULED",
    "paused": "SCHEDULED",
    "pruned": "FINISHED",
    "finished": "FINISHED",
    "stopped": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}
_LIVE = ("RUNNING", "SCHEDULED")
# These go when the folder no longer has them.
_PASSING_TAGS = ("orchestrator.reason", "orchestrator.best_checkpoint", USER_TAG_PREFIX)
_FINAL_METRICS = ("test_", "best_")
_NO_POINT = (-1, math.inf)
# Live ranks wait this long, and take at most a tenth of the writer's time.
_RANK_SECONDS, _PAUSE_PER_RANKING = 1.0, 10
_LOG_SECONDS = 30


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
    log_due: float = 0.0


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
        self._ranks: dict[SweepFolder, LiveRanks] = {}
        self._ranks_due = 0.0
        self._recalled: set[AnyPath] = set()

    def sync(self, folder: Stored, live: bool, new: bool = False, idle: bool = False) -> None:
        """`live` says that a driver is at work; `new` that MLflow cannot know the folder yet.

        An `idle` trial waits for its turn.
        """
        if (owner := folder.owner.path) not in self._recalled:
            folder.recall_secrets()
            self._recalled.add(owner)
        view = view_of(folder, live)
        status = _status(view, live, idle)
        try:
            self._update(folder, view, status, live, new)
        except MlflowException as error:
            if not was_refused(error):
                raise
            # Someone may have deleted the run or its experiment.
            self._logged.clear()
            self._finder.forget_experiments()
            self._update(folder, view, status, live, new=False)

    def log_live_ranks(self) -> None:
        """If it is time for that."""
        if (began := time.monotonic()) < self._ranks_due:
            return
        for sweep, ranks in self._ranks.items():
            if (changes := ranks.changes()) and not _has_ended(sweep):
                rows = {run: metric_points(own, 0, ranks.time) for run, own in changes.items()}
                parent = self._parent(sweep)
                (best,) = metric_points(
                    {f"best_{ranks.objective.metric}": ranks.best}, 0, ranks.time
                )
                step, value = parent.latest.get(best.name, (-1, math.nan))
                if repr(value) != repr(best.value):
                    rows[parent.run_id] = [best._replace(step=(step := step + 1))]
                self._log_to_many(rows)
                parent.latest[best.name] = (step, best.value)
                ranks.mark_logged(changes)
        spent = time.monotonic() - began
        self._ranks_due = began + max(_RANK_SECONDS, _PAUSE_PER_RANKING * spent)

    def _live_ranks(self, sweep: SweepFolder) -> LiveRanks:
        """After a resume, it begins with the trials that MLflow has already."""
        if sweep not in self._ranks:
            config = sweep.record().config
            settings = SweepConfig.parse(config["sweep"])
            is_repeated = settings.repeats > 1 or settings.confirm > 0
            ranks = LiveRanks(Objective.parse(config["objective"]), is_repeated)
            for trial in () if _has_ended(sweep) else sweep.trials():
                with suppress(DamagedRecord):  # The driver names it.
                    if run_id := self._linked_run(trial):
                        ranks.update(StoredRun.read(trial), run_id)
            self._ranks[sweep] = ranks
        return self._ranks[sweep]

    def _update(self, folder: Stored, view: View, status: str, live: bool, new: bool) -> None:
        is_live = _MLFLOW_STATUS[status] in _LIVE
        tags = view.tags | {STATUS_TAG: status}
        if folder.owner.path != folder.path:
            tags["mlflow.parentRunId"] = self._parent(SweepFolder(folder.owner.path)).run_id
        # Put back only on success: after a failure, MLflow is asked what it has.
        logged = self._logged.pop(folder.path, None) or self._open(folder, view, tags, new)
        if not trainable_of(view.record.config).SAVES_CHECKPOINTS and _was_rewritten(logged, view):
            typed = _typed_in_mlflow(self._client.get_run(logged.run_id).data.tags)
            self._client.delete_run(logged.run_id)
            logged = self._open(folder, view, tags | typed, new=False)
        self._log(logged, view, tags, _summary_points(logged, view, is_live))
        if live and view.run and folder.owner.path != folder.path:
            self._live_ranks(SweepFolder(folder.owner.path)).update(view.run, logged.run_id)
        ranks = ((self._linked_run(trial), points) for trial, points in view.ranks.items())
        self._log_to_many({run_id: points for run_id, points in ranks if run_id})
        if view.saved_view and view.saved_view != logged.saved_view:
            key = SAVED_VIEW_TAG + view.record.id
            self._client.set_experiment_tag(logged.experiment_id, key, view.saved_view)
            logged.saved_view = view.saved_view
        try:
            self._upload(logged, folder, view, is_live)
        finally:
            self._set_status(logged, view, _MLFLOW_STATUS[status])
        if not is_live and logged.may_have_duplicates:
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
            place = own_artifacts(self._target, "runs", run.info.run_id, run.info.artifact_uri)
            run = run if place == run.info.artifact_uri else self._client.get_run(run.info.run_id)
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

    def _parent(self, sweep: SweepFolder) -> _Logged:
        if sweep.path not in self._logged:
            view = view_of(sweep, live=True)
            self._logged[sweep.path] = self._open(sweep, view, view.tags, new=False)
        return self._logged[sweep.path]

    def _set_status(self, logged: _Logged, view: View, wanted: str) -> None:
        # A resume can end before MLflow has seen it begin, and only the end time then changes.
        ended = _milliseconds(view.outcome.time) if view.outcome else None
        if logged.status == wanted and ended in (None, logged.end_time):
            return
        if wanted in _LIVE:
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

    def _linked_run(self, folder: Folder) -> str | None:
        link = TrackingLink.read_if_present(folder.path)
        return link.run_id if link and link.view == self._target.view else None

    def _log_to_many(self, points: dict[str, list[MetricPoint]]) -> None:
        """By run id."""
        if not (rows := {run_id: _metrics(own) for run_id, own in points.items()}):
            return
        if self._bulk:
            self._bulk.add(rows)
            return
        for run_id, metrics in rows.items():
            try:
                self._client.log_batch(run_id, metrics, synchronous=True)
            except MlflowException as error:
                if not was_refused(error):  # If it was, someone has deleted this trial there.
                    raise

    def _upload(self, logged: _Logged, folder: Stored, view: View, is_live: bool) -> None:
        files = files_below(folder.artifacts)
        log = folder.path / LOG_FILE
        is_due = not is_live or time.monotonic() > logged.log_due
        if is_due and log.is_file() and log.stat().st_size:
            files[LOG_FILE], logged.log_due = log, time.monotonic() + _LOG_SECONDS
        if not (self._target.sqlite_file or view.record.config["tracking"].get("diff")):
            files.pop(DIFF, None)
        for name, path in files.items():
            if logged.artifacts.get(name) != (changed := path.stat().st_mtime_ns):
                try:
                    # The client's own call would first read the whole run back, to learn this URI.
                    repository = get_artifact_repository(
                        logged.artifact_uri, self._client.tracking_uri
                    )
                    with (log_excerpt if path == log else without_secrets)(path) as file:
                        repository.log_artifact(str(file), name.rpartition("/")[0] or None)
                except Exception as error:
                    raise UploadFailed(name) from error
                logged.artifacts[name] = changed


def _status(view: View, live: bool, idle: bool) -> str:
    if view.outcome:
        return fate(view.run, "") if view.run else view.outcome.status
    if not live:
        return "interrupted"
    return ("paused" if view.run.history else "waiting") if idle and view.run else "running"


def _has_ended(folder: Folder) -> bool:
    return (folder.path / FolderOutcome.FILE).is_file()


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


def _summary_points(logged: _Logged, view: View, is_live: bool) -> list[MetricPoint]:
    """MLflow shows the point with the highest step, and cannot forget one.

    So a score from before a resume that holds no longer, as after a failure, is ended with NaN.
    """
    ended = view.outcome.time if view.outcome else time.time()
    current = {point.name for point in (*view.summary, *view.epochs)}
    outdated = [
        MetricPoint(name, math.nan, step, ended)
        for name, (step, _) in logged.latest.items()
        if name.startswith(_FINAL_METRICS) and name not in current and not is_live
    ]
    due = []
    for point in (*view.summary, *outdated):
        step, value = logged.latest.get(point.name, _NO_POINT)
        if is_live and step > point.step:  # It has gone back to an earlier checkpoint.
            continue
        # What is resumed with nothing left to do ends again, at another time.
        if step < point.step or repr(float(value)) != repr(float(point.value)):
            due.append(point._replace(step=max(step, point.step)))
    return due


def _metrics(points: list[MetricPoint]) -> list[Metric]:
    return [Metric(p.name, p.value, _milliseconds(p.time), p.step) for p in points]


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
