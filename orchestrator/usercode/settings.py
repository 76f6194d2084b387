"""Puts back the settings of a process that the user's code may change, where it is not forked.

A fork server has neither a notebook's classes nor a connection to Ray. For a single run or the
driver's check, starting one would import PyTorch a second time, which added 1.7 s to a run of 4.3.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeAlias

from orchestrator.errors import OrchestratorError
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import targets_in
from orchestrator.usercode.importing import active_code, in_code_directory, resolve

# How to read one, and how to write it.
_Setting: TypeAlias = tuple[Callable[[], Any], Callable[[Any], object]]


def import_targets(config: Tree) -> None:
    """A target that cannot be imported is reported by whatever needs it, with its key."""
    with in_code_directory():
        for target in sorted(targets_in(config)):
            with suppress(OrchestratorError):
                resolve(target, "")


@contextmanager
def settings_kept(config: Tree) -> Iterator[None]:
    """Undoes what the config's code sets in the block. What it sets when it is imported stays."""
    with ExitStack() as undo:
        if active_code():
            import_targets(config)
            for read, write in (*_python_settings(), *_torch_settings()):
                # PyTorch refuses to read an old TF32 switch once a new one is in use.
                with suppress(RuntimeError):
                    undo.callback(_put_back, read, write, read())
        yield


@contextmanager
def exits_raised() -> Iterator[None]:
    """In the block `os._exit` raises as `sys.exit` does, except in a child such as a loader's."""
    leave, pid = os._exit, os.getpid()

    def raise_or_leave(status: int) -> NoReturn:
        if os.getpid() != pid:
            leave(status)
        raise SystemExit(status)

    os._exit = raise_or_leave
    try:
        yield
    finally:
        os._exit = leave


@contextmanager
def default_variables(variables: dict[str, str]) -> Iterator[None]:
    """Sets those that are unset, for the block."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
    with suppress(RuntimeError, FileNotFoundError):  # As above, or the folder was removed.
        if read() == value:
            return
    write(value)


def _python_settings() -> list[_Setting]:
    return [
        (os.environ.copy, set_environment),
        (os.getcwd, os.chdir),
        (sys.getrecursionlimit, sys.setrecursionlimit),
    ]


def _torch_settings() -> list[_Setting]:
    import torch

    backends = torch.backends
    switches: dict[Any, tuple[str, ...]] = {
        backends.cudnn: ("enabled", "benchmark", "deterministic", "allow_tf32"),
        backends.mkldnn: ("enabled", "deterministic"),
    }
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (
            torch.get_default_device,
            # Even "cpu" would leave a hook on every call of PyTorch's.
            lambda device: torch.set_default_device(None if device.type == "cpu" else device),
        ),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(
            (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
            for kind in ("cpu", "cuda")
        ),
        *(
            (partial(getattr, owner, name), partial(setattr, owner, name))
            for owner, names in switches.items()
            for name in names
        ),
    ]
