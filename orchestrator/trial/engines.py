"""The engine that trains a run: the config's own, or the same on several workers."""

import math
from functools import partial

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import Engine, Setup
from orchestrator.engines.hardware import claim
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trees import Tree
from orchestrator.trial.build import build_setup, load_dataset, require_same_data
from orchestrator.trial.events import Share
from orchestrator.trial.recorder import Recorder
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate, in_code_directory


def build_engine(
    recorder: Recorder, dataset: Dataset, device: torch.device, share: Share
) -> Engine:
    config = recorder.config
    setup = build_setup(config, dataset, device)
    if share.workers == 1:
        return config.engine.build(setup)
    from orchestrator.engines.data_parallel.engine import ParallelEngine
    from orchestrator.engines.data_parallel.team import Team

    return ParallelEngine(
        setup,
        Team(share.workers, share.cpus, share.gpus),
        partial(
            _worker_setup,
            config.to_tree(),
            recorder.code,
            recorder.start,
            dataset.fingerprint,
            share,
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
