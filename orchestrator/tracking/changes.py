"""What an MLflow run has, and what it lacks of its folder's view."""

import math
import time
from dataclasses import dataclass, field, replace

from orchestrator.tracking.view import (
    NOTE_MARK,
    NOTE_TAG,
    STATUS_TAG,
    USER_TAG_PREFIX,
    MetricPoint,
    View,
)
from orchestrator.trainables import trainable_of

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


@dataclass(frozen=True)
class Changes:
    points: list[MetricPoint] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    dropped_tags: list[str] = field(default_factory=list)
    # MLflow's own, if it is to be set. An end without a time is now.
    status: str | None = None
    end_time: int | None = None

    @property
    def ends(self) -> bool:
        return self.status not in (None, *_LIVE)

    def parted(self) -> tuple["Changes", "Changes"]:
        """The content, and the status."""
        return (
            replace(self, status=None, end_time=None),
            Changes(status=self.status, end_time=self.end_time),
        )


@dataclass
class Logged:
    """What MLflow is known to have for one run."""

    run_id: str
    experiment_id: str
    status: str
    end_time: int | None
    artifact_uri: str
    may_have_duplicates: bool = False
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    # The step and value of each metric's last point.
    latest: dict[str, tuple[int, float]] = field(default_factory=dict)
    saved_view: str | None = None
    artifacts: dict[str, int] = field(default_factory=dict)
    log_due: float = 0.0

    def lacks(self, view: View, own_tags: dict[str, str]) -> Changes:
        params = {key: value for key, value in view.params.items() if key not in self.params}
        # A param can never change, so a later value (train.epochs, say) becomes a tag.
        changed = {
            f"changed.{key}": value
            for key, value in view.params.items()
            if self.params.get(key, value) != value or f"changed.{key}" in self.tags
        }
        wanted = own_tags | changed
        if NOTE_MARK not in self.tags.get(NOTE_TAG, NOTE_MARK) and "orchestrator.dir" in self.tags:
            del wanted[NOTE_TAG]
        # Each metric goes on after its last step, so a batch that a crash cut short is completed.
        points = [p for p in view.epochs if p.step > self.latest.get(p.name, _NO_POINT)[0]]
        status = own_tags[STATUS_TAG]
        # A resume can end before MLflow has seen it begin, and only the end time then changes.
        ended = milliseconds(view.outcome.time) if view.outcome else None
        is_known = self.status == _MLFLOW_STATUS[status] and ended in (None, self.end_time)
        return Changes(
            points + _summary_points(self, view, is_live(status)),
            params,
            {key: value for key, value in wanted.items() if self.tags.get(key) != value},
            [key for key in self.tags if key.startswith(_PASSING_TAGS) and key not in wanted],
            *(() if is_known else (_MLFLOW_STATUS[status], ended)),
        )

    def take(self, changes: Changes) -> None:
        """Once they are written."""
        self.params |= changes.params
        self.tags |= changes.tags
        for key in changes.dropped_tags:
            del self.tags[key]
        self.latest |= {point.name: (point.step, point.value) for point in changes.points}
        self.status = changes.status or self.status
        self.end_time = changes.end_time or self.end_time


def is_live(status: str) -> bool:
    return _MLFLOW_STATUS[status] in _LIVE


def was_rewritten(logged: Logged, view: View) -> bool:
    """A run that starts over reports again, and MLflow cannot forget a point."""
    if trainable_of(view.record.config).SAVES_CHECKPOINTS:
        return False
    points = {(point.name, point.step, repr(float(point.value))) for point in view.epochs}
    names = {point.name for point in view.epochs} - {point.name for point in view.summary}
    return any(
        (name, step, repr(float(value))) not in points
        for name, (step, value) in logged.latest.items()
        if name in names
    )


def _summary_points(logged: Logged, view: View, live: bool) -> list[MetricPoint]:
    """MLflow shows the point with the highest step, and cannot forget one.

    So a score from before a resume that holds no longer, as after a failure, is ended with NaN.
    """
    ended = view.outcome.time if view.outcome else time.time()
    current = {point.name for point in (*view.summary, *view.epochs)}
    outdated = [
        MetricPoint(name, math.nan, step, ended)
        for name, (step, _) in logged.latest.items()
        if name.startswith(_FINAL_METRICS) and name not in current and not live
    ]
    due = []
    for point in (*view.summary, *outdated):
        step, value = logged.latest.get(point.name, _NO_POINT)
        if live and step > point.step:  # It has gone back to an earlier checkpoint.
            continue
        # What is resumed with nothing left to do ends again, at another time.
        if step < point.step or repr(float(value)) != repr(float(point.value)):
            due.append(point._replace(step=max(step, point.step)))
    return due


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
