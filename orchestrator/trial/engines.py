"""The engine that trains a run: the config's own, or the same on several workers."""

import math
from functools import partial

import torch

from orchestrator.config import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.owncode.bundle import Code
from orchestrator.owncode.importing import activate, in_code_directory
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.training.engine import Engine, Setup
from orchestrator.training.hardware import claim
from orchestrator.trees import Tree
from orchestrator.trial.build import build_setup, load_dataset, require_same_data
from orchestrator.trial.events import Share
from orchestrator.trial.ledger import Ledger


def build_engine(ledger: Ledger, dataset: Dataset, device: torch.device, share: Share) -> Engine:
    config = ledger.config
    setup = build_setup(config, dataset, device)
    if share.workers == 1:
        return config.engine.build(setup)
    from orchestrator.parallel.engine import ParallelEngine
    from orchestrator.parallel.team import Team

    return ParallelEngine(
        setup,
        Team(share.workers, share.cpus, share.gpus),
        partial(
            _worker_setup, config.to_tree(), ledger.code, ledger.start, dataset.fingerprint, share
        ),
        pause_seconds=60 * (config.checkpoint.every_minutes or math.inf),
    )


def _worker_setup(
    tree: Tree, code: Tree | None, start: Checkpoint | None, fingerprint: str, share: Share
) -> Setup:
    """Runs in each worker, which reads the data but never the run's folder."""
    device, config = claim(share.threads, share.gpus), RunConfig.parse(tree)
    if code:  # The driver has trusted it.
        activate(Code.parse(code))
    with in_code_directory():
        dataset = load_dataset(config, start)
        require_same_data(dataset, fingerprint, config)
        return build_setup(config, dataset, device)
