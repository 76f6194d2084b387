"""A script's own W&B calls."""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import channel


def prepare(module: Any) -> None:
    """In a W&B sweep, the library runs disabled and the trial takes the service's place."""
    config = channel.trial()["wandb"]
    if config is None or not hasattr(module, "init"):
        return
    original = module.init

    class Summary(module.sdk.lib.disabled.SummaryDisabled):  # type: ignore[misc]
        def __setitem__(self, name: str, value: Any) -> None:
            self.update({name: value})

        __setattr__ = __setitem__

        def update(self, *args: Any, **kwargs: Any) -> None:
            dict.update(self, *args, **kwargs)
            channel.send("summary", metrics=_flat(dict(*args, **kwargs)))

    def log(data: Any, step: Any = None, commit: Any = None, **_: Any) -> None:
        dict.update(module.summary, data)
        numbers = {"step_" if name == "step" else name: v for name, v in _flat(data).items()}
        channel.send("report", metrics=numbers if step is None else {**numbers, "step": int(step)})

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        run = original(*args, **{**kwargs, "mode": "disabled"})
        # As in a sweep of its own, the script's defaults cannot replace these values.
        run.config.merge_locked(config, user="sweep", _allow_val_change=True)
        run._settings.root_dir = channel.trial()["dir"]
        os.makedirs(run.dir, exist_ok=True)
        run.log = module.log = log
        run.summary = module.summary = Summary()
        return run

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise RuntimeError(f"wandb.{name} needs W&B's service, which --wandb never contacts.")

    module.init, module.login = init, lambda *_, **__: True
    for name in ("sweep", "agent"):
        setattr(module, name, functools.partial(refuse, name))
    module.Api.__init__ = functools.partial(refuse, "Api")


def _flat(data: Any, prefix: str = "") -> dict[str, float]:
    numbers = {}
    for name, value in data.items():
        if isinstance(value, dict):
            numbers.update(_flat(value, f"{prefix}{name}."))
        elif not isinstance(value, str) and (number := channel.as_number(value)) is not None:
            numbers[f"{prefix}{name}"] = number
    return numbers
