"""A Hydra application's output folder and composed config."""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

from .. import channel
from .patching import around


def prepare(module: Any) -> None:
    @around(module.Hydra, "run")
    def run(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        task, overrides = call.arguments["task_function"], call.arguments["overrides"]

        @functools.wraps(task)
        def reporting(config: Any) -> Any:
            # Unresolved, as Hydra itself keeps it: a resolver may read a secret.
            if channel.is_first_rank():
                tree = sys.modules["omegaconf"].OmegaConf.to_container(config)
                with open(channel.path_of(channel.COMPOSED), "w") as file:
                    json.dump(tree, file, default=str)
            return task(config)

        # It comes first, so that one of the user's own wins.
        folder = channel.trial()["dir"].replace("'", "\\'").replace("${", "\\${")
        call.arguments["overrides"] = [f"hydra.run.dir='{folder}'", *overrides]
        call.arguments["task_function"] = reporting
        return original(*call.args, **call.kwargs)
