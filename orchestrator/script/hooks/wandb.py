"""In a W&B sweep, the library runs disabled and the trial takes the service's place."""

from __future__ import annotations

import functools
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .. import channel
from .patching import around
from .wandb_summaries import Summaries

# The `log` of a run that syncs TensorBoard.
_syncing: list[Callable[..., None]] = []


def prepare(module: Any) -> None:
    trial = channel.trial()
    if trial["wandb"] is None or not hasattr(module, "init"):
        return
    original = module.init
    summaries = Summaries(trial["objective"], trial["direction"], trial["last_report"])
    # W&B's count of steps, which a script may read and pass on.
    position = 0

    class Summary(module.sdk.lib.disabled.SummaryDisabled):  # type: ignore[misc]
        def __setitem__(self, name: str, value: Any) -> None:
            self.update({name: value})

        __setattr__ = __setitem__

        def update(self, *args: Any, **kwargs: Any) -> None:
            dict.update(self, *args, **kwargs)
            channel.send("summary", metrics=_flat(dict(*args, **kwargs)))

    def log(data: Any, step: Any = None, commit: Any = None, *_: Any, **__: Any) -> None:
        nonlocal position
        dict.update(module.summary, data)
        numbers = {"step_" if name == "step" else name: v for name, v in _flat(data).items()}
        numbers = summaries.completed(numbers)
        sys.audit(channel.REPORT_EVENT, numbers)
        channel.send("report", metrics=numbers if step is None else {**numbers, "step": int(step)})
        position = position if step is None else int(step)
        position += step is None if commit is None else bool(commit)

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        run = original(*args, **{**kwargs, "mode": "disabled"})
        # As in a sweep of its own, the script's defaults cannot replace these values.
        run.config.merge_locked(trial["wandb"], user="sweep", _allow_val_change=True)
        run._settings.root_dir = trial["dir"]
        os.makedirs(run.dir, exist_ok=True)
        type(run).step = property(lambda _: position)
        define = run.define_metric

        def define_metric(name: str, *args: Any, **kwargs: Any) -> Any:
            summaries.define(name, args[3] if args[3:] else kwargs.get("summary"))
            return define(name, *args, **kwargs)

        own = {"log": log, "summary": Summary(), "define_metric": define_metric}
        own["log_model"] = lambda path, *_, **__: _keep(path, run.dir)
        own["log_artifact"] = functools.partial(_keep_artifact, run.log_artifact, run.dir)
        for name, value in own.items():
            setattr(run, name, value)
            setattr(module, name, value)
        _syncing[:] = [log] if run._settings.sync_tensorboard else []
        return run

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise RuntimeError(f"wandb.{name} needs W&B's service, which --wandb never contacts.")

    module.init, module.login = init, lambda *_, **__: True
    for name in ("sweep", "agent"):
        setattr(module, name, functools.partial(refuse, name))
    module.Api.__init__ = functools.partial(refuse, "Api")


def prepare_tensorboard(module: Any) -> None:
    if channel.trial()["wandb"] is None:
        return

    @around(module.SummaryWriter, "add_scalar")
    def add_scalar(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        for log in _syncing:
            log({call.arguments["tag"]: call.arguments["scalar_value"]})
        return original(*call.args, **call.kwargs)


def _keep_artifact(
    original: Callable[..., Any], folder: str, artifact_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """A model that goes to W&B is often written to a temporary folder, and nowhere else."""
    if isinstance(artifact_or_path, (str, os.PathLike)):
        if (args[1] if args[1:] else kwargs.get("type")) == "model":
            _keep(artifact_or_path, folder)
    elif artifact_or_path.type == "model":
        for name, entry in artifact_or_path.manifest.entries.items():
            # The library's own copy, since the original may be gone.
            if entry.local_path:
                _copy(entry.local_path, os.path.join(folder, name))
    return original(artifact_or_path, *args, **kwargs)


def _keep(path: Any, folder: str) -> None:
    if not channel.is_inside(str(path), channel.trial()["dir"]):
        _copy(path, os.path.join(folder, os.path.basename(os.path.abspath(path))))


def _copy(source: Any, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.isdir(source):
        shutil.copytree(source, path, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, path)


def _flat(data: Any, prefix: str = "") -> dict[str, float]:
    numbers = {}
    for name, value in data.items():
        if isinstance(value, Mapping):
            numbers.update(_flat(value, f"{prefix}{name}."))
        elif not isinstance(value, str) and (number := channel.as_number(value)) is not None:
            numbers[f"{prefix}{name}"] = number
    return numbers
