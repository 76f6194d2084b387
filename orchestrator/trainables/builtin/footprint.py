"""Measures the memory that a trial takes on a GPU, by training it for a few steps."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from orchestrator.config.run import RunConfig
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.build import CheckedNetwork, build_setup, load_dataset
from orchestrator.training.hardware import claimed
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate, in_code_directory
from orchestrator.waiting import finish

# From the second on, the optimiser's state is there too.
_STEPS = 3
_MOST_TRIED = 4


class Footprint(NamedTuple):
    """In bytes."""

    # The most that any of the trials held.
    tensors: int
    # Of the card, without this process's tensors.
    free: int


def largest(candidates: Sequence[CheckedNetwork]) -> list[CheckedNetwork]:
    """By their weights, and by the activations of a batch in training and in evaluation."""

    def sizes(candidate: CheckedNetwork) -> tuple[int, ...]:
        train, network = candidate.config.train, candidate.network
        shapes = [network.input_shape, *(row.output_shape for row in network.rows)]
        each = sum(math.prod(shape) for shape in shapes if isinstance(shape, tuple))
        return network.parameters, each * train.batch_size, each * train.eval_batch_size

    by_size = {sizes(candidate): candidate for candidate in candidates}
    leaders = [max(by_size, key=lambda size: (size[n], size)) for n in range(3)]
    return [by_size[size] for size in dict.fromkeys([*leaders, *by_size])][:_MOST_TRIED]


def measure(trials: list[tuple[Tree, Checkpoint | None]], code: Tree | None) -> Footprint | None:
    """For a new process that has a card to itself. None if that is no CUDA device."""
    if code:  # The driver has trusted it.
        activate(Code.parse(code))
    with claimed(1, 1) as device, in_code_directory():
        if device.type != "cuda":
            return None
        for tree, start in trials:
            # Compiling takes long, and lowers the need if anything. In its search for quick
            # kernels, cuDNN would take all the memory that it can get.
            plain = {"compile": False, "deterministic": True}
            config = RunConfig.parse(tree | {"train": tree["train"] | plain})
            _train_briefly(config, start, device)
        free, _ = torch.cuda.mem_get_info()
        return Footprint(torch.cuda.max_memory_reserved(), free + torch.cuda.memory_reserved())


def _train_briefly(config: RunConfig, start: Checkpoint | None, device: torch.device) -> None:
    torch.cuda.empty_cache()
    dataset = load_dataset(config, start)
    engine = config.engine.build(build_setup(config, dataset, device))
    for _ in islice(engine.train_epoch(1), _STEPS + 1):
        pass
    finish(engine.evaluate(dataset.val))
