"""What surrounds each call from Python, so that the caller's process is left as it was."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from orchestrator.api.request import Request
from orchestrator.api.training import Started
from orchestrator.errors import BadInput
from orchestrator.store.runs import metrics_of
from orchestrator.store.s3_path import S3Path
from orchestrator.trees import TARGET, Tree
from orchestrator.trial.events import EpochSaved, Event, Notice
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.trust import code_session

Location: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = str | Mapping[str, Any]

_log = logging.getLogger("orchestrator")


@contextmanager
def session(
    verb: str,
    overrides: Sequence[Overrides],
    config_dir: Location | None,
    trust_code: bool,
    space: Mapping[str, Any] | None = None,
) -> Iterator[Request]:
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
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, S3Path):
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


def log_event(event: Event | Started) -> None:
    """The default listener: notices are warnings, and epochs are at the level INFO."""
    if isinstance(event, Notice):
        _log.warning(event.text)
    elif isinstance(event, EpochSaved):
        line: Tree = event.line
        _log.info("%s epoch %d %s", event.run.id, line["epoch"], metrics_of(line))
