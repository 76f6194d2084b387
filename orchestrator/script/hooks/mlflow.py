"""A script's own MLflow calls."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import channel
from .patching import around


def prepare(module: Any) -> None:
    """The environment names the trial's own store, which a script must not leave."""
    if not hasattr(module, "set_tracking_uri"):  # A file of the user's with that name.
        return
    own, original = os.environ.get("MLFLOW_TRACKING_URI"), module.set_tracking_uri

    @functools.wraps(original)
    def set_tracking_uri(uri: Any) -> None:
        if uri and uri != own:
            channel.say(
                "What the script logs to MLflow goes to its trial's run, not to its own store. "
                "trial.hooks=false leaves it alone."
            )
            os.environ[channel.OWN_MLFLOW] = str(uri)
            if not os.environ.get("MLFLOW_REGISTRY_URI"):
                module.set_registry_uri(str(uri))
        original(own)

    module.set_tracking_uri = set_tracking_uri


def prepare_store(module: Any) -> None:
    """Other runs, and so their artifacts, are read from the store that the script named."""

    def read(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        try:
            return original(*call.args, **call.kwargs)
        except module.MlflowException:
            is_own = channel.is_inside(
                call.arguments["self"].root_directory, channel.trial()["dir"]
            )
            if not (is_own and os.environ.get(channel.OWN_MLFLOW)):
                raise
        other = sys.modules["mlflow"].MlflowClient(os.environ[channel.OWN_MLFLOW])
        return getattr(other, original.__name__)(*call.args[1:], **call.kwargs)

    for name in ("get_run", "get_logged_model"):
        if hasattr(module.FileStore, name):
            around(module.FileStore, name)(read)
