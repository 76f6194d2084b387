"""Brings MLflow up to date with a folder, adding only what it lacks."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import DamagedRecord
from orchestrator.run.stored import StoredRun
from orchestrator.store.files import files_below
from orchestrator.store.folders import DIFF, Folder, FolderOutcome, TrackingLink
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import LOG_FILE, RunFolder
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.analysis.leaderboard import fate

from orchestrator.tracking.connection import connect, own_artifacts, own_location  # isort: skip  (quiets MLflow)
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.tracking.bulk import BulkWriter
from orchestrator.tracking.changes import Changes, Logged, is_live, milliseconds, was_rewritten
from orchestrator.tracking.failures import UploadFailed, concerns_one_folder, was_refused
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
    MetricPoint,
    View,
    metric_points,
    view_of,
)

# Live ranks wait this long, and take at most a tenth of the writer's time.
_RANK_SECONDS, _PAUSE_PER_RANKING = 1.0, 10
_LOG_SECONDS = 30


class Due(NamedTuple):
    folder: Stored
    # MLflow cannot know the folder yet.
    new: bool = False
    # It is a trial that waits for its turn.
    idle: bool = False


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
        self._logged: dict[AnyPath, Logged] = {}
        self._ranks: dict[SweepFolder, LiveRanks] = {}
        self._ranks_due = 0.0
        self._views: dict[AnyPath, View] = {}
        # Those that `prepare` has made a run for.
        self._created: set[AnyPath] = set()
        self._recalled: set[AnyPath] = set()

    def prepare(self, due: Sequence[Due], live: bool) -> None:
        """Writes in one transaction most of what the `sync` of each would, which has to follow."""
        self._views.clear()
        if self._bulk is None:
            return
        ready: list[tuple[Stored, View, dict[str, str], str]] = []
        for each in due:
            try:
                ready += self._ready(each, live)
            except Exception as error:
                if not concerns_one_folder(error):  # If it does, its `sync` meets it again.
                    raise
        written, moved = [], partial(own_location, self._target)
        with self._bulk.transaction() if ready else nullcontext():
            for folder, view, tags, experiment in ready:
                logged = self._logged.get(folder.path) or self._bulk.create(
                    experiment, view.record.created, tags.get("mlflow.user"), moved
                )
                if logged and self._bulk.apply(logged.run_id, changes := logged.lacks(view, tags)):
                    written.append((folder, view, logged, changes))
        self._created = {folder.path for folder, *_ in written} - self._logged.keys()
        for folder, _, logged, changes in written:
            logged.take(changes)
            self._logged[folder.path] = logged
        for folder, view, logged, _ in written:
            if folder.path in self._created and not view.outcome:
                self._link(folder, logged.run_id, logged.experiment_id)

    def _ready(self, due: Due, live: bool) -> Iterator[tuple[Stored, View, dict[str, str], str]]:
        """A run about which MLflow need not be asked, with its view, tags and experiment."""
        folder, known = due.folder, self._logged.get(due.folder.path)
        is_new = due.new and not known and not TrackingLink.read_if_present(folder.path)
        if isinstance(folder, RunFolder) and (known or is_new):
            view = self._views[folder.path] = self._view(folder, live)
            if not (known and was_rewritten(known, view)):
                tags = self._tags(folder, view, _status(view, live, due.idle))
                yield folder, view, tags, self._finder.experiment_id(view.experiment)

    def sync(self, folder: Stored, live: bool, new: bool = False, idle: bool = False) -> None:
        """`live` says that a driver is at work. For the others, see `Due`."""
        view = self._views.pop(folder.path, None) or self._view(folder, live)
        status = _status(view, live, idle)
        try:
            self._update(folder, view, status, live, new and folder.path not in self._created)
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

    def _view(self, folder: Stored, live: bool) -> View:
        if (owner := folder.owner.path) not in self._recalled:
            folder.recall_secrets()
            self._recalled.add(owner)
        return view_of(folder, live)

    def _tags(self, folder: Stored, view: View, status: str) -> dict[str, str]:
        tags = view.tags | {STATUS_TAG: status}
        if folder.owner.path != folder.path:
            tags["mlflow.parentRunId"] = self._parent(SweepFolder(folder.owner.path)).run_id
        return tags

    def _update(self, folder: Stored, view: View, status: str, live: bool, new: bool) -> None:
        tags = self._tags(folder, view, status)
        # Put back only on success: after a failure, MLflow is asked what it has.
        logged = self._logged.pop(folder.path, None) or self._open(folder, view, tags, new)
        if was_rewritten(logged, view):
            typed = _typed_in_mlflow(self._client.get_run(logged.run_id).data.tags)
            self._client.delete_run(logged.run_id)
            logged = self._open(folder, view, tags | typed, new=False)
        content, ending = logged.lacks(view, tags).parted()
        self._write({logged.run_id: content})
        logged.take(content)
        if live and view.run and folder.owner.path != folder.path:
            self._live_ranks(SweepFolder(folder.owner.path)).update(view.run, logged.run_id)
        ranks = ((self._linked_run(trial), points) for trial, points in view.ranks.items())
        self._log_to_many({run_id: points for run_id, points in ranks if run_id})
        if view.saved_view and view.saved_view != logged.saved_view:
            key = SAVED_VIEW_TAG + view.record.id
            self._client.set_experiment_tag(logged.experiment_id, key, view.saved_view)
            logged.saved_view = view.saved_view
        try:
            self._upload(logged, folder, view, is_live(status))
        finally:
            self._write({logged.run_id: ending})
            logged.take(ending)
        if not is_live(status) and logged.may_have_duplicates:
            experiment = self._finder.experiment_id(view.experiment)
            self._finder.delete_empty_duplicates(folder, experiment, kept=logged.run_id)
        if view.outcome:
            self._link(folder, logged.run_id, logged.experiment_id, settled=view.outcome.time)
        else:
            self._logged[folder.path] = logged

    def _open(self, folder: Stored, view: View, tags: dict[str, str], new: bool) -> Logged:
        """Finds the folder's run, or creates it."""
        experiment = self._finder.experiment_id(view.experiment)
        link = TrackingLink.read_if_present(folder.path)
        new = new and link is None
        run = None if new else self._finder.run(folder, experiment)
        is_created = run is None
        if run is None:
            started = milliseconds(view.record.created)
            run = self._client.create_run(experiment, started, tags, tags[NAME_TAG])
        run_id, data = run.info.run_id, run.data
        is_linked = link is not None and link.run_id == run_id
        if not is_linked and not (new and view.outcome):
            self._link(folder, run_id, run.info.experiment_id)
            if isinstance(folder, SweepFolder) and not new:
                # Its trials, too, were deleted, lost or kept in another store.
                for stale in (folder, *folder.trials()):
                    self._on_stale(stale)
        logged = Logged(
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
        if is_created:
            logged.artifact_uri = own_artifacts(self._target, "runs", run_id, logged.artifact_uri)
        return logged

    def _link(
        self, folder: Stored, run: str, experiment: str, settled: float | None = None
    ) -> None:
        view = self._target.view
        TrackingLink(run_id=run, experiment_id=experiment, settled=settled, view=view).write(
            folder.path
        )

    def _parent(self, sweep: SweepFolder) -> Logged:
        if sweep.path not in self._logged:
            view = view_of(sweep, live=True)
            self._logged[sweep.path] = self._open(sweep, view, view.tags, new=False)
        return self._logged[sweep.path]

    def _write(self, due: dict[str, Changes], if_present: bool = False) -> None:
        """By run id. A run that someone has deleted raises, unless `if_present`."""
        due = {run_id: changes for run_id, changes in due.items() if changes != Changes()}
        if self._bulk and due:
            with self._bulk.transaction():
                due = {run: each for run, each in due.items() if not self._bulk.apply(run, each)}
        for run_id, changes in due.items():
            try:
                self._send(run_id, changes)
            except MlflowException as error:
                if not (if_present and was_refused(error)):
                    raise

    def _send(self, run_id: str, changes: Changes) -> None:
        metrics = [Metric(p.name, p.value, milliseconds(p.time), p.step) for p in changes.points]
        params = [Param(*item) for item in changes.params.items()]
        tags = [RunTag(*item) for item in changes.tags.items()]
        if metrics or params or tags:
            self._client.log_batch(run_id, metrics, params, tags, synchronous=True)
        for key in changes.dropped_tags:
            self._client.delete_tag(run_id, key)
        if changes.ends:
            self._client.set_terminated(run_id, changes.status, changes.end_time)
        elif changes.status:
            self._client.update_run(run_id, status=changes.status)

    def _linked_run(self, folder: Folder) -> str | None:
        link = TrackingLink.read_if_present(folder.path)
        return link.run_id if link and link.view == self._target.view else None

    def _log_to_many(self, points: dict[str, list[MetricPoint]]) -> None:
        """By run id."""
        self._write({run_id: Changes(own) for run_id, own in points.items()}, if_present=True)

    def _upload(self, logged: Logged, folder: Stored, view: View, live: bool) -> None:
        files = files_below(folder.artifacts)
        log = folder.path / LOG_FILE
        is_due = not live or time.monotonic() > logged.log_due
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
