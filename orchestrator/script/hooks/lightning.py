"""Lightning's `Trainer`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from .. import channel
from .folders import followed, own_folder, was_left_behind
from .patching import around
from .training import begin_training, hold_if_asked, numbers_in, remember, send_metrics


def prepare(module: Any) -> None:
    class Reporter(module.Callback):  # type: ignore[misc]
        # The validation that waits for its epoch's training metrics, and the one that was sent.
        waiting = sent = None

        def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
            self.on_train_end(trainer, None)
            hold_if_asked(trainer.is_global_zero)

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
                metrics, saves = numbers_in(trainer.callback_metrics), trainer.checkpoint_callback
                if trainer.is_global_zero:
                    send_metrics(metrics, self.waiting, saves is not None)
                self.waiting, self.sent = None, (self.waiting, metrics, saves is not None)

        def on_train_end(self, trainer: Any, model: Any) -> None:
            """The model's own `on_train_epoch_end` comes after that of a callback."""
            self.on_train_epoch_end(trainer, model)
            if self.sent:
                (step, before, saves), self.sent = self.sent, None
                now = numbers_in(trainer.callback_metrics)
                later = {k: v for k, v in now.items() if repr(v) != repr(before.get(k))}
                if later and trainer.is_global_zero:
                    send_metrics(later, step, saves)

        def on_test_end(self, trainer: Any, model: Any) -> None:
            if trainer.is_global_zero:
                send_metrics(trainer.callback_metrics, None)

        def on_exception(self, trainer: Any, model: Any, exception: BaseException) -> None:
            # After SIGTERM it exits with status 0.
            if getattr(trainer, "received_sigterm", False):
                channel.send("interrupted")

    # Lightning pickles its callbacks for the processes that it spawns.
    Reporter.__qualname__ = "Reporter_" + module.__name__.replace(".", "_")
    globals()[Reporter.__qualname__] = Reporter

    @around(module.Trainer, "__init__")
    def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        folder = call.arguments.get("default_root_dir")
        call.arguments["default_root_dir"] = (
            own_folder(folder) if folder else channel.trial()["dir"]
        )
        original(call.arguments.pop("self"), **call.arguments)

    def move_argument(owner: Any, name: str) -> None:
        @around(owner, "__init__")
        def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
            if call.arguments.get(name):
                call.arguments[name] = own_folder(call.arguments[name])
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
        if (path := call.arguments.get("ckpt_path")) and os.path.exists(moved := followed(path)):
            call.arguments["ckpt_path"] = moved
        return original(*call.args, **call.kwargs)

    around(module.Trainer, "validate")(evaluate)
    around(module.Trainer, "test")(evaluate)

    @around(module.Trainer, "fit")
    def fit(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = begin_training()
        if checkpoint:
            call.arguments["ckpt_path"] = checkpoint
            if "weights_only" in call.signature.parameters:
                # This very script wrote it, with whatever its hyperparameters hold.
                call.arguments["weights_only"] = False
        elif was_left_behind(call.arguments.get("ckpt_path")):
            call.arguments["ckpt_path"] = None
        return evaluate(call, original)

    @around(module.Trainer, "save_checkpoint")
    def save(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        original(*call.args, **call.kwargs)
        trainer, path = call.arguments["self"], str(call.arguments["filepath"])
        resumable = trainer.state.status == "running" and not call.arguments.get("weights_only")
        if resumable and trainer.is_global_zero and trainer.global_step:
            remember(path, path)
