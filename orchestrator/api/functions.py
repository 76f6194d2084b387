"""The Python API, which `import orchestrator` offers. docs/reference/python-api.md describes it.

An override is a string as on the command line, or a dict from dotted keys to values.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from orchestrator.api import resuming, retraining, sweeping, training
from orchestrator.api.predicting import load_predictor
from orchestrator.api.request import Request
from orchestrator.api.results import RunResult, SweepResult
from orchestrator.api.training import Listener, Started
from orchestrator.config.space import MAX_GRID_POINTS
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.run.events import EpochSaved, Event, Notice
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import metrics_of
from orchestrator.trainables import trainable_of
from orchestrator.trainables.builtin.build import load_network
from orchestrator.trees import TARGET, Tree
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.trust import code_session

Location: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = str | Mapping[str, Any]
_log = logging.getLogger("orchestrator")
# A result, or whatever RUN is on the command line.
Run: TypeAlias = RunResult | SweepResult | Location | AnyPath
ResultT = TypeVar("ResultT", bound=RunResult | SweepResult)


class RunFailed(OrchestratorError):
    """A run failed, or every trial of a sweep did. `result` is what there is of it."""

    def __init__(self, result: RunResult | SweepResult) -> None:
        runs = [result] if isinstance(result, RunResult) else result.trials
        first = next((run for run in runs if run.reason), None)
        super().__init__(f"{result.name} failed: {first.reason if first else 'it has no result.'}")
        self.result = result
        if first and first.traceback:
            self.add_note(first.traceback)


def log_event(event: Event | Started) -> None:
    """The default listener: notices are warnings, and epochs are at the level INFO."""
    if isinstance(event, Notice):
        _log.warning(event.text)
    elif isinstance(event, EpochSaved):
        line: Tree = event.line
        _log.info("%s epoch %d %s", event.run.id, line["epoch"], metrics_of(line))


def train(
    *overrides: Overrides,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult:
    """Trains one run, such as `train("+exp=digits", {"optim.lr": 0.1})`."""
    with _session("train", overrides, config_dir, trust_code) as request:
        return _unless_failed(training.train(request, listener))


def sweep(
    *overrides: Overrides,
    space: Mapping[str, Any] | None = None,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> SweepResult:
    """Trains many runs. `space` gives each key a list of values, or a sweep in Hydra's grammar."""
    with _session("sweep", overrides, config_dir, trust_code, space) as request:
        return _unless_failed(sweeping.sweep(request, listener))


def resume(
    run: Run,
    *overrides: Overrides,
    update_code: bool = False,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult | SweepResult:
    """Continues a run or a sweep. `train.epochs` or `sweep.trials` extends it."""
    with _session("resume", overrides, None, trust_code) as request:
        return _unless_failed(resuming.resume(_reference(run), request, listener, update_code))


def retrain(
    run: Run,
    *overrides: Overrides,
    all_data: bool = False,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult | SweepResult:
    """A new run of that config, or of a sweep's winner. `all_data` adds the validation split.

    With `sweep.seeds` or `sweep.folds`, it is a sweep on fresh seeds.
    """
    with _session("retrain", overrides, None, trust_code) as request:
        return _unless_failed(retraining.retrain(_reference(run), request, listener, all_data))


def evaluate(
    run: Run,
    *overrides: Overrides,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult:
    """Measures the best checkpoint, on its own data or on that which the overrides name."""
    reload = {"reload": _reference(run), "eval_only": True}
    with _session("evaluate", [*overrides, reload], config_dir, trust_code) as request:
        return _unless_failed(training.train(request, listener))


def load_model(run: Run, *overrides: Overrides, trust_code: bool = False) -> nn.Module:
    """The best network, on the CPU and in evaluation mode. It takes preprocessed inputs."""
    with _session("load_model", overrides, None, trust_code) as request:
        return load_network(request.model(_reference(run), "load_model")).module


def load_state(run: Run, *overrides: Overrides) -> Any:
    """What a training function of your own saved with its best epoch. It runs no code."""
    with _session("load_state", overrides, None, False) as request:
        checkpoint = request.model(_reference(run), "load_state")
        return trainable_of(checkpoint.manifest.config).saved_state(checkpoint)


def predict(
    run: Run,
    inputs: Any,
    *overrides: Overrides,
    extrapolate: bool = False,
    trust_code: bool = False,
) -> NDArray[Any]:
    """The best network's output for raw inputs: an array, tensor, data frame, texts or files."""
    with _session("predict", overrides, None, trust_code) as request:
        return load_predictor(request.model(_reference(run), "predict"), extrapolate).outputs(
            inputs
        )


def log_model(run: Run, *overrides: Overrides, trust_code: bool = False) -> str:
    """Logs the best model to its MLflow run. Returns the URI for `mlflow.pyfunc.load_model`."""
    from orchestrator.api.mlflow_model import log_checkpoint

    with _session("log_model", overrides, None, trust_code) as request:
        return log_checkpoint(request.model(_reference(run), "log_model"), request)


@contextmanager
def _session(
    verb: str,
    overrides: Sequence[Overrides],
    config_dir: Location | None,
    trust_code: bool,
    space: Mapping[str, Any] | None = None,
) -> Iterator[Request]:
    """Surrounds each call, so that the caller's process is left as it was."""
    folders = [] if config_dir is None else [Path(config_dir).expanduser().absolute()]
    given = [item if isinstance(item, str) else _plain(item) for item in overrides]
    if wrong := [item for item in given if not isinstance(item, str | dict)]:
        raise BadInput(f"An override is a 'KEY=VALUE' string or a dict, found {wrong[0]!r}.")
    command = [f"orchestrator.{verb}", *map(str, given)]
    with code_session(folders, trust_code), _torch_kept(), generators_kept(), torch.enable_grad():
        yield Request(given, folders, command, _plain(space or {}))


@contextmanager
def _torch_kept() -> Iterator[None]:
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    # Asking for the state of a GPU that is not in use would claim memory on it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark


def _plain(value: Any) -> Any:
    """As YAML would give it. A class or a function stands for its dotted name."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, range) and value[MAX_GRID_POINTS:]:
        raise BadInput(f"{value} has more than {MAX_GRID_POINTS:,} values. Give an interval().")
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, AnyPath):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "<")
    if "<" in name or module not in sys.modules:
        raise BadInput(
            f"{value!r:.80} cannot be part of a config, which is saved as text. Give plain values, "
            f"or {{'{TARGET}': CLASS, ...}} with a class or function that a module defines."
        )
    return f"{module}.{name}"


def _reference(run: Run) -> str:
    path = run.dir if isinstance(run, RunResult | SweepResult) else run
    return str(path) if isinstance(path, AnyPath) else os.fspath(path)


def _unless_failed(result: ResultT) -> ResultT:
    if result.status == "failed":
        raise RunFailed(result)
    return result
