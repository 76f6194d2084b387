"""Trains and sweeps neural networks with Hydra, Ray Tune and MLflow."""
# ruff: noqa: F405

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api.comparing import compare
    from orchestrator.api.finding import find, runs
    from orchestrator.api.functions import *  # noqa: F403
    from orchestrator.api.results import RunResult, SweepResult
    from orchestrator.errors import BadInput, OrchestratorError, UserCodeError
    from orchestrator.script.channel import params, report
    from orchestrator.trainables.function.context import Context

__version__ = "0.3.0"
__all__ = [
    "BadInput",
    "Context",
    "OrchestratorError",
    "RunFailed",
    "RunResult",
    "SweepResult",
    "UserCodeError",
    "compare",
    "evaluate",
    "find",
    "load_model",
    "load_state",
    "log_model",
    "params",
    "predict",
    "report",
    "resume",
    "retrain",
    "runs",
    "sweep",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that `--help` does not wait for PyTorch."""
        if name in __all__:
            light = ("script.channel", "errors", "api.finding", "trainables.function.context")
            for home in (*light, "api.comparing", "api.functions"):
                if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
