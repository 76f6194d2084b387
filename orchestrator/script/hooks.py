"""Makes the libraries that a script uses take part in its trial. Each function gets its module."""

from __future__ import annotations

import functools
import inspect
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import channel

_trainings = 0
# The folders that the script named, and those that its trial uses in their place.
_moved: dict[str, str] = {}


def lightning(module: Any) -> None:
    class Reporter(module.Callback):  # type: ignore[misc]
        # The validation that waits for its epoch's training metrics, and the one that was sent.
        waiting = sent = None

        def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
            self.on_train_end(trainer, None)
            _hold_if_asked(trainer.is_global_zero)

        def on_validation_end(self, trainer: Any, model: Any) -> None:
            if trainer.sanity_checking:
                return
            if trainer.state.fn != "fit":
                self.on_test_end(trainer, model)
                return
            self.waiting = trainer.global_step
            if not trainer.is_last_batch:
                self.on_train_epoch_end(trainer, model)

        def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
            if self.waiting is not None:
                # All ranks ask for the metrics, since they may compute them together.
                metrics, saves = _numbers(trainer.callback_metrics), trainer.checkpoint_callback
                if trainer.is_global_zero:
                    _send(metrics, self.waiting, saves is not None)
                self.waiting, self.sent = None, (self.waiting, metrics, saves is not None)

        def on_train_end(self, trainer: Any, model: Any) -> None:
            """The model's own `on_train_epoch_end` comes after that of a callback."""
            self.on_train_epoch_end(trainer, model)
            if self.sent:
                (step, before, saves), self.sent = self.sent, None
                now = _numbers(trainer.callback_metrics)
                later = {k: v for k, v in now.items() if repr(v) != repr(before.get(k))}
                if later and trainer.is_global_zero:
                    _send(later, step, saves)

        def on_test_end(self, trainer: Any, model: Any) -> None:
            if trainer.is_global_zero:
                _send(trainer.callback_metrics, None)

        def on_exception(self, trainer: Any, model: Any, exception: BaseException) -> None:
            # After SIGTERM it exits with status 0.
            if getattr(trainer, "received_sigterm", False):
                channel.send("interrupted")

    # Lightning pickles its callbacks for the processes that it spawns.
    Reporter.__qualname__ = "Reporter_" + module.__name__.replace(".", "_")
    globals()[Reporter.__qualname__] = Reporter

    @_around(module.Trainer, "__init__")
    def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        folder = call.arguments.get("default_root_dir")
        call.arguments["default_root_dir"] = _own(folder) if folder else channel.trial()["dir"]
        original(call.arguments.pop("self"), **call.arguments)

    def move_argument(owner: Any, name: str) -> None:
        @_around(owner, "__init__")
        def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
            if call.arguments.get(name):
                call.arguments[name] = _own(call.arguments[name])
            original(*call.args, **call.kwargs)

    # These come before the Trainer's own folder.
    move_argument(module.callbacks.ModelCheckpoint, "dirpath")
    for name in ("CSVLogger", "TensorBoardLogger", "WandbLogger"):
        move_argument(getattr(module.loggers, name), "save_dir")

    def with_reporter(trainer: Any) -> None:
        if not any(isinstance(callback, Reporter) for callback in trainer.callbacks):
            # First, so that no checkpoint is ahead of the reports.
            trainer.callbacks.insert(0, Reporter())

    def evaluate(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        with_reporter(call.arguments["self"])
        if (path := call.arguments.get("ckpt_path")) and os.path.exists(moved := _followed(path)):
            call.arguments["ckpt_path"] = moved
        return original(*call.args, **call.kwargs)

    _around(module.Trainer, "validate")(evaluate)
    _around(module.Trainer, "test")(evaluate)

    @_around(module.Trainer, "fit")
    def fit(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = _begin_training()
        if checkpoint:
            call.arguments["ckpt_path"] = checkpoint
            if "weights_only" in call.signature.parameters:
                # This very script wrote it, with whatever its hyperparameters hold.
                call.arguments["weights_only"] = False
        elif _was_left_behind(call.arguments.get("ckpt_path")):
            call.arguments["ckpt_path"] = None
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

        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            _hold_if_asked(state.is_world_process_zero)

        def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
            losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
            if state.is_world_process_zero and self.training:
                saves = args.save_strategy != "no" and not getattr(args, "save_only_model", False)
                trained = {"train_loss": losses[-1]} if losses else {}
                _send({**trained, **metrics}, state.global_step, saves)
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
        args = call.arguments.get("args")
        if args is not None:
            args.output_dir = _own(args.output_dir)
        original(*call.args, **call.kwargs)
        call.arguments["self"].add_callback(Reporter())

    @_around(module.Trainer, "train")
    def train(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = _begin_training()
        if checkpoint:
            call.arguments["resume_from_checkpoint"] = checkpoint
        elif _was_left_behind(call.arguments.get("resume_from_checkpoint")):
            call.arguments["resume_from_checkpoint"] = None
        return original(*call.args, **call.kwargs)


def hydra(module: Any) -> None:
    @_around(module.Hydra, "run")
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


def mlflow(module: Any) -> None:
    """The environment names the trial's own store, which a script must not leave."""
    if not hasattr(module, "set_tracking_uri"):  # A file of the user's with that name.
        return
    own, original = os.environ.get("MLFLOW_TRACKING_URI"), module.set_tracking_uri

    @functools.wraps(original)
    def set_tracking_uri(uri: Any) -> None:
        if uri and uri != own:
            _say(
                "What the script logs to MLflow goes to its trial's run, not to its own store. "
                "trial.hooks=false leaves it alone."
            )
            os.environ[channel.OWN_MLFLOW] = str(uri)
            if not os.environ.get("MLFLOW_REGISTRY_URI"):
                module.set_registry_uri(str(uri))
        original(own)

    module.set_tracking_uri = set_tracking_uri


def mlflow_store(module: Any) -> None:
    """Other runs, and so their artifacts, are read from the store that the script named."""

    def read(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        try:
            return original(*call.args, **call.kwargs)
        except module.MlflowException:
            is_own = _is_inside(call.arguments["self"].root_directory, channel.trial()["dir"])
            if not (is_own and os.environ.get(channel.OWN_MLFLOW)):
                raise
        other = sys.modules["mlflow"].MlflowClient(os.environ[channel.OWN_MLFLOW])
        return getattr(other, original.__name__)(*call.args[1:], **call.kwargs)

    for name in ("get_run", "get_logged_model"):
        if hasattr(module.FileStore, name):
            _around(module.FileStore, name)(read)


def wandb(module: Any) -> None:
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


def _around(owner: Any, name: str) -> Callable[[Any], None]:
    """Replaces a method by a function that gets the call's arguments by name, and the method."""
    original = getattr(owner, name)

    def replace(wrapper: Any) -> None:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(inspect.signature(original).bind(*args, **kwargs), original)

        setattr(owner, name, method)

    return replace


def _numbers(metrics: Any) -> dict[str, float]:
    numbers = {name: channel.as_number(value) for name, value in metrics.items()}
    return {name: v for name, v in numbers.items() if v is not None and name != "epoch"}


def _send(metrics: Any, step: int | None, saves: bool = False) -> None:
    """A validation during training has a step. Any other evaluation gives final metrics."""
    if step is None:
        channel.send("evaluation", metrics=_numbers(metrics))
    elif channel.trial()["frameworks_report"]:
        channel.send("validation", metrics={**_numbers(metrics), "step": step}, saves=bool(saves))


def _hold_if_asked(is_first: bool) -> None:
    """Before a batch, every save is over. The trial may then end the script."""
    if is_first and os.path.exists(channel.path_of(channel.HOLD)):
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        channel.send("held")
        while True:
            time.sleep(60)


def _own(folder: Any) -> Any:
    """Trials that share a folder would overwrite, remove and load each other's checkpoints."""
    trial = channel.trial()
    if not trial["in_sweep"] or _is_inside(str(folder), trial["dir"]):
        return folder
    given = os.path.abspath(folder)
    if given not in _moved:
        own = _followed(given)
        if own == given:
            own = os.path.join(trial["dir"], os.path.basename(given))
            while own in _moved.values():
                own += "_"
        _moved[given] = own
        _say(f"This trial uses {own}, in place of {folder}.")
    return _moved[given]


def _followed(path: Any) -> Any:
    """Where a path in a folder that was moved lies now, if it does."""
    for given, own in _moved.items():
        if _is_inside(str(path), given) and not _is_inside(str(path), channel.trial()["dir"]):
            return os.path.normpath(os.path.join(own, os.path.relpath(path, given)))
    return path


def _was_left_behind(checkpoint: Any) -> bool:
    """One in the folder that the script saves to is an earlier run's, and not this trial's."""
    if not isinstance(checkpoint, (str, os.PathLike)) or not os.path.exists(checkpoint):
        return False
    # A folder that holds the whole project may also hold a model to start from.
    is_numbered = os.path.basename(os.path.abspath(checkpoint)).startswith("checkpoint-")
    is_old = not _is_inside(str(checkpoint), channel.trial()["dir"]) and any(
        _is_inside(str(checkpoint), given) and (is_numbered or not _is_inside(os.getcwd(), given))
        for given in _moved
    )
    if is_old:
        _say(f"This trial starts afresh, and not from {checkpoint}.")
    return is_old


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
            channel.send("resuming")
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
    path = os.path.join(channel.trial()["dir"], channel.CHECKPOINTS)
    if not os.path.exists(path):
        return []
    with open(path, "rb") as file:
        stored = json.load(file)
    return list(stored["checkpoints"]) if stored["format_version"] == 1 else []


def _store_checkpoints(entries: list[Any]) -> None:
    path = os.path.join(channel.trial()["dir"], channel.CHECKPOINTS)
    aside = f"{path}.{os.getpid()}"
    with open(aside, "w") as file:
        json.dump({"format_version": 1, "checkpoints": entries}, file)
    os.replace(aside, path)


def _is_inside(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(folder) + os.sep)


def _say(text: str) -> None:
    print(f"[orchestrator] {text}", file=sys.stderr)
