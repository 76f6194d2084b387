"""What `check` adds: a real training step, a save and a load, on the CPU."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from orchestrator.store.checkpoints import Checkpoint, Manifest
from orchestrator.trainables.builtin.build import CheckedNetwork, build_setup
from orchestrator.training.engine import State
from orchestrator.training.trainer import Trainer
from orchestrator.usercode.importing import in_code_directory
from orchestrator.usercode.serialising import pack
from orchestrator.usercode.tracebacks import user_errors

# Enough for batch norm, and quick for a large model.
_MOST_EXAMPLES = 8


def dry_run(built: CheckedNetwork) -> nn.Module:
    """Returns the model as it trains, so with its frozen weights marked."""
    config, dataset = built.config, built.dataset
    with in_code_directory(), user_errors("A first training step"):
        setup = build_setup(config, dataset, torch.device("cpu"), built.start)
        small = {
            "batch_size": min(config.train.batch_size, _MOST_EXAMPLES),
            "accumulate": min(config.train.accumulate, 2),
            "precision": "fp32",
            "compile": False,
        }
        engine = Trainer(replace(setup, train=config.train.model_copy(update=small)))
        if config.eval_only:
            return engine.model
        steps = engine.train_epoch(1)
        for _ in itertools.islice(steps, 2):  # The first comes before any step.
            pass
        state = engine.state_dict()
        if config.checkpoint.every_minutes and state.mid_epoch:
            pack(vars(state.mid_epoch))
        with tempfile.TemporaryDirectory() as folder:
            manifest = Manifest(config=config.to_tree(), data=dataset.info.to_tree())
            saved = Checkpoint.save(Path(folder, "saved"), manifest, state.weights, state.training)
            engine.load_state_dict(State(saved.weights(), saved.training_state()))
        steps.close()
        engine.close()
    return engine.model
