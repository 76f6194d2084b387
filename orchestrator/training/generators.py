"""The state of the global random generators, in a form that a checkpoint can hold."""

import random
from typing import Any

import numpy as np
import torch

from orchestrator.cuda import api, is_cuda


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    states = {
        "torch": torch.get_rng_state(),
        "numpy": (kind, np.asarray(keys, np.int64), *rest),
        "python": random.getstate(),
    }
    return states | ({"cuda": api(device).get_rng_state(device)} if is_cuda(device) else {})


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    """A GPU's generator is left as it is if the states come from a CPU."""
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    if is_cuda(device) and "cuda" in states:
        api(device).set_rng_state(states["cuda"], device)
