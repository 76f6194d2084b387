"""The Python API, which `import orchestrator` offers. docs/reference/python-api.md describes it.

An override is a string as on the command line, or a dict from dotted keys to values.
"""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray
from torch import nn

from orchestrator.api import resuming, sweeping, training
from orchestrator.api.predicting import Predictor
from orchestrator.api.results import RunResult, SweepResult
from orchestrator.api.session import Location, Overrides, log_event, session
from orchestrator.api.training import Listener
from orchestrator.errors import OrchestratorError
from orchestrator.store.s3_path import S3Path
from orchestrator.trial.build import load_network
from orchestrator.trial.kinds.function import saved_state

# A result, or whatever RUN is on the command line.
Run: TypeAlias = RunResult | SweepResult | Location | S3Path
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


def train(
    *overrides: Overrides,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult:
    """Trains one run, such as `train("+exp=digits", {"optim.lr": 0.1})`."""
    with session("train", overrides, config_dir, trust_code) as request:
        return _unless_failed(training.train(request, listener))


def sweep(
    *overrides: Overrides,
    space: Mapping[str, Any] | None = None,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> SweepResult:
    """Trains many runs. `space` gives each key a list of values, or a sweep in Hydra's grammar."""
    with session("sweep", overrides, config_dir, trust_code, space) as request:
        return _unless_failed(sweeping.sweep(request, listener))


def resume(
    run: Run,
    *overrides: Overrides,
    update_code: bool = False,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult | SweepResult:
    """Continues a run or a sweep. `train.epochs` or `sweep.trials` extends it."""
    with session("resume", overrides, None, trust_code) as request:
        return _unless_failed(resuming.resume(_reference(run), request, listener, update_code))


def evaluate(
    run: Run,
    *overrides: Overrides,
    config_dir: Location | None = None,
    trust_code: bool = False,
    listener: Listener = log_event,
) -> RunResult:
    """Measures the best checkpoint, on its own data or on that which the overrides name."""
    reload = {"reload": _reference(run), "eval_only": True}
    with session("evaluate", [*overrides, reload], config_dir, trust_code) as request:
        return _unless_failed(training.train(request, listener))


def load_model(run: Run, *overrides: Overrides, trust_code: bool = False) -> nn.Module:
    """The best network, on the CPU and in evaluation mode. It takes preprocessed inputs."""
    with session("load_model", overrides, None, trust_code) as request:
        return load_network(request.model(_reference(run), "load_model")).module


def load_state(run: Run, *overrides: Overrides) -> Any:
    """What a training function of your own saved with its best epoch. It runs no code."""
    with session("load_state", overrides, None, False) as request:
        return saved_state(request.model(_reference(run), "load_state"))


def predict(run: Run, inputs: Any, *overrides: Overrides, trust_code: bool = False) -> NDArray[Any]:
    """The best network's output for raw inputs: an array, a tensor, a data frame or files."""
    with session("predict", overrides, None, trust_code) as request:
        return Predictor(request.model(_reference(run), "predict")).outputs(inputs)


def log_model(run: Run, *overrides: Overrides, trust_code: bool = False) -> str:
    """Logs the best model to its MLflow run. Returns the URI for `mlflow.pyfunc.load_model`."""
    from orchestrator.api.mlflow_model import log_checkpoint

    with session("log_model", overrides, None, trust_code) as request:
        return log_checkpoint(request.model(_reference(run), "log_model"), request)


def _reference(run: Run) -> str:
    path = run.dir if isinstance(run, RunResult | SweepResult) else run
    return str(path) if isinstance(path, S3Path) else os.fspath(path)


def _unless_failed(result: ResultT) -> ResultT:
    if result.status == "failed":
        raise RunFailed(result)
    return result
