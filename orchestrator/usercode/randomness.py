"""The global generators of PyTorch, NumPy and Python, which the user's code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Leaves the generators of GPUs alone."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    seed_host(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Undoes what the block does to the host's generators."""
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with generators_kept():
        seed_host(seed)
        yield
