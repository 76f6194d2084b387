"""What MLflow should show for a folder. Nothing here talks to MLflow."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.config.objective import Objective
from orchestrator.config.parameters import parameter_key
from orchestrator.config.space import Dimension
from orchestrator.store.folders import FolderOutcome, FolderRecord
from orchestrator.store.logged import Logged
from orchestrator.store.lookup import Stored
from orchestrator.store.runs import RunFolder, metrics_of, steps_done
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trees import as_text, flatten
from orchestrator.trial.summary import Trial

ID_TAG = "orchestrator.id"
_MAX_KEY, _MAX_VALUE, _MAX_NAME = 240, 6000, 240


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float
    # The epoch that it came with, which for a per-epoch metric is its step. Under
    # `train.steps`, every point's step.
    epoch: int


@dataclass(frozen=True)
class View:
    record: FolderRecord
    outcome: FolderOutcome | None
    params: dict[str, str]
    tags: dict[str, str]
    # Logged once per step.
    epochs: list[Point]
    # Logged when the run ends.
    summary: list[Point]

    @property
    def name(self) -> str:
        return _storable(self.record.name)[:_MAX_NAME]

    @property
    def experiment(self) -> str:
        return str(self.record.config["tracking"]["experiment"])


def view_of(folder: Stored) -> View:
    return _run_view(folder) if isinstance(folder, RunFolder) else _sweep_view(folder)


def _run_view(folder: RunFolder) -> View:
    run = Trial.read(folder)
    record, outcome = run.record, run.outcome
    tags = _common_tags(record) | {"orchestrator.data_fingerprint": record.data_fingerprint}
    params = _params(record.config)
    if info := record.trial:
        # A config group's choice is no leaf of the config.
        params |= {key: value for key, value in info.params.items() if key not in params}
        tags["orchestrator.sweep"], tags["orchestrator.trial"] = info.sweep, info.number
        tags["orchestrator.fused"] = info.fused
        tags["orchestrator.adoptions"] = [a.model_dump() for a in info.adoptions] or None
    epochs = [
        point
        for line in run.history
        for point in _points(metrics_of(line), steps_done([line]) or line["epoch"], line["time"])
    ]
    if record.config.get("train", {}).get("log_every"):
        epochs = sorted(_step_points(run) + epochs, key=lambda point: point.epoch)
    if logged := run.is_command and Logged.read_if_present(folder.path):
        params |= {
            _apart(key, params): v for key, v in logged.params.items() if _is_new(key, v, params)
        }
        tags = logged.tags | tags
        epochs += _logged_points(logged, run)
    summary = []
    if outcome:
        tags["orchestrator.reason"] = outcome.reason
        final = dict(outcome.metrics)
        if run.best_epoch and not run.broken:
            # MLflow's table shows a metric's last value, but a run is judged by its best.
            objective = Objective.parse(record.config["objective"]).metric
            final |= {"best_epoch": run.best_epoch, f"best_{objective}": run.metrics.get(objective)}
        summary = _points(final, steps_done(run.history) or len(run.history), outcome.time)
    return View(record, outcome, _texts(params), _texts(tags, nulls=False), epochs, summary)


def _params(config: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters keep the names that were typed."""
    settings = {k: v for k, v in config.items() if k not in ("sweep", "params", "as_typed")}
    typed = {parameter_key(name): value for name, value in config.get("params", {}).items()}
    return flatten(settings) | typed


def _is_new(key: str, value: Any, params: dict[str, Any]) -> bool:
    return key not in params or as_text(value) not in (as_text(params[key]), str(params[key]))


def _apart(name: str, taken: Collection[str]) -> str:
    """What a script logs never takes the place of what its run has recorded."""
    return f"script.{name}" if name in taken else name


def _logged_points(logged: Logged, run: Trial) -> list[Point]:
    taken = {name for line in run.history for name in metrics_of(line)} | run.metrics.keys()
    return [
        _points({_apart(name, taken): value}, step, time)[0]
        for name, value, step, time in logged.points
    ]


def _step_points(run: Trial) -> list[Point]:
    """An epoch that was not saved will be trained again, unless the run diverged in it."""
    last_epoch = len(run.history) + (run.outcome is not None and run.outcome.status == "diverged")
    by_steps = run.record.config["train"].get("steps")
    return [
        point._replace(epoch=line["step"] if by_steps else line["epoch"])
        for line in run.folder.steps()
        if line["epoch"] <= last_epoch
        for point in _points(metrics_of(line), line["step"], line["time"])
        if point.name != "step"
    ]


def _sweep_view(folder: SweepFolder) -> View:
    record, outcome = folder.record(), folder.outcome()
    dimensions = [Dimension.parse(dimension) for dimension in record.space]
    settings = {
        key: v for key, v in record.config["sweep"].items() if key not in ("space", "suggested")
    }
    params = flatten({"sweep": settings, "objective": record.config["objective"]})
    params |= {f"space.{dimension.key}": dimension.describe() for dimension in dimensions}
    tags, summary = _common_tags(record) | {"orchestrator.fusion": record.fusion.reason}, []
    if outcome:
        tags |= {"orchestrator.best": outcome.best, "mlflow.note.content": outcome.verdict}
        tags |= {f"best.{key}": value for key, value in outcome.best_params.items()}
        best = {f"best_{name}": value for name, value in outcome.best_metrics.items()}
        summary = _points(best, 0, outcome.time)
    return View(record, outcome, _texts(params), _texts(tags, nulls=False), [], summary)


def _common_tags(record: FolderRecord) -> dict[str, Any]:
    provenance = record.provenance
    return {
        ID_TAG: record.id,
        "mlflow.user": provenance.user,
        "mlflow.source.name": "orchestrator",
        "mlflow.source.git.commit": provenance.git_commit,
        "orchestrator.git_dirty": provenance.git_dirty if provenance.git_commit else None,
        "orchestrator.command": provenance.command or None,
        "orchestrator.threads": record.threads,
        **{f"version.{name}": version for name, version in provenance.versions.items()},
    }


def _points(metrics: dict[str, Any], step: int, time: float) -> list[Point]:
    return [
        Point(_key(name), float("nan") if value is None else value, step, time, epoch=step)
        for name, value in metrics.items()
    ]


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that looks like a path upwards."""
    return re.sub(r"[^\w.\- ]|^\.", "_", name)[:_MAX_KEY]


def _texts(values: dict[str, Any], nulls: bool = True) -> dict[str, str]:
    given = {key: value for key, value in values.items() if nulls or value is not None}
    return {_key(key): _storable(as_text(value))[:_MAX_VALUE] for key, value in given.items()}


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, and nothing takes the undecodable bytes of a file's name."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)
