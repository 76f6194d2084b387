"""Hugging Face's `Trainer`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from .folders import own_folder, was_left_behind
from .patching import around
from .training import begin_training, hold_if_asked, remember, send_metrics


def prepare(module: Any) -> None:
    class Reporter(module.TrainerCallback):  # type: ignore[misc]
        training = False

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.training = True

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.training = False

        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            hold_if_asked(state.is_world_process_zero)

        def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
            losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
            if state.is_world_process_zero and self.training:
                saves = args.save_strategy != "no" and not getattr(args, "save_only_model", False)
                trained = {"train_loss": losses[-1]} if losses else {}
                send_metrics({**trained, **metrics}, state.global_step, saves)
            elif state.is_world_process_zero:
                send_metrics(metrics, None)

        def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
            if state.is_world_process_zero:
                send_metrics(metrics, None)

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.is_world_process_zero and not getattr(args, "save_only_model", False):
                folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
                remember(folder, os.path.join(folder, "trainer_state.json"))

    @around(module.Trainer, "__init__")
    def create(call: inspect.BoundArguments, original: Callable[..., Any]) -> None:
        args = call.arguments.get("args")
        if args is not None:
            args.output_dir = own_folder(args.output_dir)
        original(*call.args, **call.kwargs)
        call.arguments["self"].add_callback(Reporter())

    @around(module.Trainer, "train")
    def train(call: inspect.BoundArguments, original: Callable[..., Any]) -> Any:
        checkpoint = begin_training()
        if checkpoint:
            call.arguments["resume_from_checkpoint"] = checkpoint
        elif was_left_behind(call.arguments.get("resume_from_checkpoint")):
            call.arguments["resume_from_checkpoint"] = None
        return original(*call.args, **call.kwargs)
