"""Takes what a script has logged by itself into its run's folder, from where MLflow gets it.

Its MLflow calls go to a file store in `{dir}`. Every version of MLflow can write one, it needs no
server, and the script cannot disturb the run that the driver keeps.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config.composer import to_yaml
from orchestrator.masking import masked
from orchestrator.store.files import files_below, remove_file, replace_file, share_file
from orchestrator.store.logged import Logged
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import RunFolder
from orchestrator.trees import flatten

MLFLOW_STORE = "mlruns"


def keep_logged(folder: RunFolder, files: Path, composed: Any) -> None:
    """`files` is `{dir}`, and `composed` the config of a Hydra application."""
    store, params, tags = files / MLFLOW_STORE, dict[str, Any](), dict[str, str]()
    points: list[tuple[str, float | None, int, float]] = []
    if composed is not None:
        _replace(folder.artifacts / "hydra" / "config.yaml", to_yaml(masked(composed)).encode())
        params |= flatten(composed)
    for run in sorted(store.glob("*/*/meta.yaml"), key=lambda path: path.stat().st_mtime_ns):
        params |= _texts(run.with_name("params"))
        tags |= _texts(run.with_name("tags"))
        points += _points(_texts(run.with_name("metrics")))
        _keep_files(files_below(run.with_name("artifacts")), folder.artifacts)
    for model in store.glob("*/models/*/artifacts"):
        _keep_files(files_below(model), folder.artifacts / "models" / model.parent.name)
    events = {str(path.relative_to(files)): path for path in files.rglob("*.tfevents.*")}
    _keep_files(events, folder.artifacts / "tensorboard")
    tags = {name: text for name, text in tags.items() if not name.startswith("mlflow.")}
    if params or tags or points:
        Logged(params=params, tags=tags, points=points).write(folder.path)


def _texts(folder: Path) -> dict[str, str]:
    files = files_below(folder).items()
    return {name: file.read_bytes().decode(errors="replace") for name, file in files}


def _points(metrics: dict[str, str]) -> Iterator[tuple[str, float | None, int, float]]:
    """Each line is the time in milliseconds, the value and the step. A kill may cut the last."""
    for name, text in metrics.items():
        for line in text.split("\n")[:-1]:
            moment, value, step, *_ = [*line.split(), "0"]
            finite = abs(float(value)) < float("inf")
            yield name, float(value) if finite else None, int(step), int(moment) / 1000


def _keep_files(files: Any, folder: AnyPath) -> None:
    for name, file in files.items():
        # config.yaml is the run's own.
        path = folder / (f"script/{name}" if name == "config.yaml" else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_file(path)
        share_file(file, path)


def _replace(path: AnyPath, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
