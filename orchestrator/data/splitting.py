"""Seeded, stratified subsets."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.errors import BadInput
from orchestrator.seeds import derive_seed

Indices = NDArray[np.int64]


def stratified_order(labels: NDArray[Any], seed: int) -> Indices:
    """A shuffle in which every prefix holds the classes in their overall proportions."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "split"))
    shuffled = torch.randperm(len(labels), generator=generator).numpy()
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    progress = np.empty(len(labels))
    progress[by_class] = (rank + 0.5) / np.repeat(counts, counts)
    return shuffled[np.argsort(progress[shuffled], kind="stable")]


def hold_out(labels: NDArray[Any], fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Training and validation indices."""
    held = max(round(len(labels) * fraction), 1)
    if held >= len(labels):
        raise BadInput(
            f"data.val_fraction: holding out {fraction} of {len(labels)} example(s) leaves none "
            "to train on. Lower it, or add data."
        )
    order = stratified_order(labels, seed)
    return np.sort(order[held:]), np.sort(order[:held])


def limited(indices: Indices, labels: NDArray[Any], limit: int | None, seed: int) -> Indices:
    if limit is None or limit >= len(indices):
        return indices
    return np.sort(indices[stratified_order(labels[indices], seed)[:limit]])
