"""Makes the libraries that a script uses take part in its trial. Each function gets its module."""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from . import channel

# In {dir}: the newest checkpoints that a framework has written whole.
_CHECKPOINTS = "last-checkpoints.json"
_trainings = 0


def lightning(module: Any) -> None:
    class Reporter(module.Callback):  # type: ignore[misc]
        def on_validation_end(self, trainer: Any, model: Any) -> None:
            if trainer.is_global_zero and not trainer.sanity_checking:
                fitting = trainer.state.fn == "fit"
                _send(trainer.callback_metrics, trainer.global_step if fitting else None)

        def on_test_end(self, trainer: Any, model: Any) -> None:
            if trainer.is_global_zero:
                _send(trainer.callback_metrics, None)

    # Lightning pickles its callbacks for the processes that it spawns.
    Reporter.__qualname__ = "Reporter_" + module.__name__.replace(".", "_")
    globals()[Reporter.__qualname__] = Reporter

    @_around(module.Trainer, "__init__")
    def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        # Trials that share a folder would race for its version_N.
        if call.arguments.get("default_root_dir") is None:
            call.arguments["default_root_dir"] = channel.trial()["dir"]
        original(call.arguments.pop("self"), **call.arguments)

    def with_reporter(trainer: Any) -> None:
        if not any(isinstance(callback, Reporter) for callback in trainer.callbacks):
            # First, so that no checkpoint is ahead of the reports.
            trainer.callbacks.insert(0, Reporter())

    def evaluate(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        with_reporter(call.arguments["self"])
        return original(*call.args, **call.kwargs)

    _around(module.Trainer, "validate")(evaluate)
    _around(module.Trainer, "test")(evaluate)

    @_around(module.Trainer, "fit")
    def fit(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = _begin_training()
        if checkpoint:
            call.arguments["ckpt_path"] = checkpoint
        return evaluate(call, original)

    @_around(module.Trainer, "save_checkpoint")
    def save(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        original(*call.args, **call.kwargs)
        trainer, path = call.arguments["self"], str(call.arguments["filepath"])
        resumable = trainer.state.status == "running" and not call.arguments.get("weights_only")
        if resumable and trainer.is_global_zero and trainer.global_step:
            _remember(path, path)


def transformers(module: Any) -> None:
    class Reporter(module.TrainerCallback):  # type: ignore[misc]
        training = False

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.training = True

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.training = False

        def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
            losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
            if state.is_world_process_zero and self.training:
                _send(
                    {"train_loss": losses[-1], **metrics} if losses else metrics, state.global_step
                )
            elif state.is_world_process_zero:
                _send(metrics, None)

        def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
            if state.is_world_process_zero:
                _send(metrics, None)

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.is_world_process_zero and not getattr(args, "save_only_model", False):
                folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
                _remember(folder, os.path.join(folder, "trainer_state.json"))

    @_around(module.Trainer, "__init__")
    def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        args, trial = call.arguments.get("args"), channel.trial()
        # Trials that share a folder would overwrite, remove and load each other's checkpoints.
        if args is not None and trial["in_sweep"] and not _is_inside(args.output_dir, trial["dir"]):
            own = os.path.join(trial["dir"], os.path.basename(os.path.abspath(args.output_dir)))
            _say(f"This trial's output_dir is {own}, in place of {args.output_dir}.")
            args.output_dir = own
        original(*call.args, **call.kwargs)
        call.arguments["self"].add_callback(Reporter())

    @_around(module.Trainer, "train")
    def train(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = _begin_training()
        if checkpoint:
            call.arguments["resume_from_checkpoint"] = checkpoint
        return original(*call.args, **call.kwargs)


def hydra(module: Any) -> None:
    @_around(module.Hydra, "run")
    def run(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        task, overrides = call.arguments["task_function"], call.arguments["overrides"]

        @functools.wraps(task)
        def reporting(config: Any) -> Any:
            # Unresolved, as Hydra itself keeps it: a resolver may read a secret.
            channel.send("config", config=sys.modules["omegaconf"].OmegaConf.to_container(config))
            return task(config)

        # It comes first, so that one of the user's own wins.
        folder = channel.trial()["dir"].replace("'", "\\'").replace("${", "\\${")
        call.arguments["overrides"] = [f"hydra.run.dir='{folder}'", *overrides]
        call.arguments["task_function"] = reporting
        return original(*call.args, **call.kwargs)


def mlflow(module: Any) -> None:
    """The environment names the trial's own store, which a script must not leave."""
    if not hasattr(module, "set_tracking_uri"):  # A file of the user's with that name.
        return
    own, original = os.environ.get("MLFLOW_TRACKING_URI"), module.set_tracking_uri

    @functools.wraps(original)
    def set_tracking_uri(uri: Any) -> None:
        if uri != own:
            _say("What the script logs to MLflow goes to its trial's run, not to its own store.")
        original(own)

    module.set_tracking_uri = set_tracking_uri


def _around(owner: Any, name: str) -> Callable[[Any], None]:
    """Replaces a method by a function that gets the call's arguments by name, and the method."""
    original = getattr(owner, name)

    def replace(wrapper: Any) -> None:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(inspect.signature(original).bind(*args, **kwargs), original)

        setattr(owner, name, method)

    return replace


def _send(metrics: Any, step: int | None) -> None:
    """A validation during training has a step. Any other evaluation gives final metrics."""
    numbers = {name: channel.as_number(value) for name, value in metrics.items()}
    numbers = {name: v for name, v in numbers.items() if v is not None and name != "epoch"}
    if step is None:
        channel.send("evaluation", metrics=numbers)
    elif channel.trial()["frameworks_report"]:
        channel.send("validation", metrics={**numbers, "step": step})


def _begin_training() -> str | None:
    """Returns the checkpoint to go on from. A script that trains twice always starts afresh."""
    global _trainings
    _trainings += 1
    channel.send("training")
    trial = channel.trial()
    if _trainings > 1:
        _store_checkpoints([])
    if not (trial["frameworks_resume"] and trial["frameworks_report"]):
        return None
    for path, witness, version in reversed(_stored_checkpoints()):
        path, witness = (os.path.join(trial["dir"], name) for name in (path, witness))
        if os.path.exists(witness) and version in (None, os.stat(witness).st_mtime_ns):
            _say(f"Going on from {path}.")
            return str(path)
    return None


def _remember(path: str, witness: str) -> None:
    """`witness` is the file written last. Another trial may overwrite one outside {dir}."""
    if _trainings > 1 or not os.path.exists(witness):
        return
    folder = channel.trial()["dir"]
    if _is_inside(path, folder):
        entry: list[Any] = [os.path.relpath(path, folder), os.path.relpath(witness, folder), None]
    else:
        entry = [os.path.abspath(path), os.path.abspath(witness), os.stat(witness).st_mtime_ns]
    _store_checkpoints([*_stored_checkpoints()[-2:], entry])


def _stored_checkpoints() -> list[Any]:
    path = os.path.join(channel.trial()["dir"], _CHECKPOINTS)
    if not os.path.exists(path):
        return []
    with open(path, "rb") as file:
        stored = json.load(file)
    return list(stored["checkpoints"]) if stored["format_version"] == 1 else []


def _store_checkpoints(entries: list[Any]) -> None:
    path = os.path.join(channel.trial()["dir"], _CHECKPOINTS)
    aside = f"{path}.{os.getpid()}"
    with open(aside, "w") as file:
        json.dump({"format_version": 1, "checkpoints": entries}, file)
    os.replace(aside, path)


def _is_inside(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(folder) + os.sep)


def _say(text: str) -> None:
    print(f"[orchestrator] {text}", file=sys.stderr)
