"""What must hold of a run or a sweep, whatever happened to it. Each check yields faults."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import read_if_present
from orchestrator.store.lookup import Stored
from orchestrator.store.runs import EpochLine, RunFolder, metrics_of

if TYPE_CHECKING:
    from mlflow.entities import Run
    from mlflow.tracking import MlflowClient

_TIMINGS = ("time", "epoch_seconds", "samples_per_second")
_IN_MLFLOW = {"finished": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED"}


def runs_of(folder: Stored) -> list[RunFolder]:
    if isinstance(folder, RunFolder):
        return [folder]
    return sorted(folder.trials(), key=lambda trial: trial.record().trial.number)


def differences(folder: Stored, twin: Stored) -> Iterator[str]:
    """Bit for bit, apart from timings."""
    if folder.status() != twin.status():
        yield f"{folder.id} is {folder.status()}, and its twin {twin.status()}"
    runs, twins = runs_of(folder), runs_of(twin)
    if len(runs) != len(twins):
        yield f"{folder.id} has {len(runs)} trials, and its twin {len(twins)}"
    for run, other in zip(runs, twins, strict=False):
        if _untimed(run) != _untimed(other):
            yield f"{run.id}: its epochs are not its twin's"
        elif not _same_weights(run, other):
            yield f"{run.id}: its weights are not its twin's"
        elif _ending(run) != _ending(other):
            yield f"{run.id} ended as {_ending(run)}, and its twin as {_ending(other)}"


def lost_epochs(earlier: dict[RunFolder, list[EpochLine]]) -> Iterator[str]:
    """An epoch that was trained again has another time."""
    for run, lines in earlier.items():
        if run.history()[: len(lines)] != lines:
            yield f"{run.id}: an epoch that had been saved was lost"


def mlflow_faults(
    client: "MlflowClient", shown: Sequence["Run"], folders: Sequence[Stored]
) -> Iterator[str]:
    """`shown` must be these folders and their trials, with each of their points once."""
    everything = {member.id: member for folder in folders for member in (folder, *runs_of(folder))}
    counts = Counter(run.data.tags.get("orchestrator.id") for run in shown)
    for name in counts.keys() | everything.keys():
        if counts[name] != (name in everything):
            yield f"{name} is in MLflow {counts[name]} times"
    for run in shown:
        if folder := everything.get(run.data.tags.get("orchestrator.id")):
            yield from (f"{folder.id}: {fault}" for fault in _run_faults(client, run, folder))


def _run_faults(client: "MlflowClient", run: "Run", folder: Stored) -> Iterator[str]:
    run_id = run.info.run_id
    if folder.mlflow_run != run_id:
        yield "its folder names another MLflow run"
    if run.info.status != _IN_MLFLOW.get(folder.status(), "FAILED"):
        yield f"it is {folder.status()}, but {run.info.status} in MLflow"
    parent = None if folder.owner.path == folder.path else folder.owner.mlflow_run
    if run.data.tags.get("mlflow.parentRunId") != parent:
        yield "it has the wrong parent in MLflow"
    expected = _points(folder)
    for name in expected.keys() | run.data.metrics.keys():
        points = sorted((p.step, p.value) for p in client.get_metric_history(run_id, name))
        # A trial's standing is logged anew each time that its sweep ends.
        is_standing = name not in expected and name.startswith(("rank", "mean_", "fresh_"))
        if len(set(points)) != len(points) and not is_standing:
            yield f"MLflow has a point of {name} twice"
        elif name in expected and not _agree(name, points, expected[name]):
            yield f"MLflow's points of {name} are not the folder's"


def _points(folder: Stored) -> dict[str, list[tuple[int, float | None]]]:
    points: dict[str, list[tuple[int, float | None]]] = {}
    if isinstance(folder, RunFolder):
        history, outcome = folder.history(), folder.outcome()
        for line in history:
            for name, value in metrics_of(line).items():
                points.setdefault(name, []).append((line["epoch"], value))
        for name, value in outcome.metrics.items() if outcome else ():
            points[name] = [(len(history), value)]
    return points


def _agree(name: str, logged: list[tuple], expected: list[tuple]) -> bool:
    if name in _TIMINGS:  # MLflow keeps the first ones, if a damaged epoch is trained again.
        return [step for step, _ in logged] == [step for step, _ in expected]
    # A run that was extended has also been tested at its earlier end.
    return (logged[-1:] if name.startswith("test_") else logged) == expected


def _untimed(run: RunFolder) -> list[EpochLine]:
    """From the file itself, since `history` would mend it."""
    lines = map(json.loads, (read_if_present(run.path / "metrics.jsonl") or b"").splitlines())
    return [{k: v for k, v in line.items() if k not in _TIMINGS} for line in lines]


def _ending(run: RunFolder) -> object:
    outcome = run.outcome()
    return outcome and (outcome.status, outcome.metrics)


def _same_weights(run: RunFolder, other: RunFolder) -> bool:
    for paths in zip(*(r.best_and_last(r.history()) for r in (run, other)), strict=True):
        ours, theirs = (Checkpoint.open(path).weights() if path else {} for path in paths)
        if ours.keys() != theirs.keys() or not all(torch.equal(ours[k], theirs[k]) for k in ours):
            return False
    return True
