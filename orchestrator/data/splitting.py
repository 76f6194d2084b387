"""Which rows validate: a seeded, stratified share or fold, whole groups, or the latest rows."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.data.dataset import DataConfig
from orchestrator.errors import BadInput
from orchestrator.seeds import derive_seed

Indices = NDArray[np.int64]

# data.version=1 knows only these.
PLAIN_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_NAMES = (
    PLAIN_SPLIT_NAMES | dict.fromkeys(("dev", "eval", "evaluation"), "val") | {"holdout": "test"}
)


def split_named(name: str) -> str | None:
    """The split that a name such as `training_set`, `seg_test` or `TrainData` speaks of."""
    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())
    stems = (re.sub("(set|data|images)$", "", word) for word in words)
    splits = {SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def stratified_order(labels: NDArray[Any], seed: int) -> Indices:
    """A shuffle in which every prefix holds the classes in their overall proportions."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "split"))
    shuffled = torch.randperm(len(labels), generator=generator).numpy()
    if len(labels) and labels.min() == labels.max():
        return shuffled
    ranked = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[ranked], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    progress = np.empty(len(labels))
    progress[ranked] = (rank + 0.5) / np.repeat(counts, counts)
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


def by_class(config: DataConfig, labels: NDArray[Any]) -> tuple[Indices, Indices]:
    """Training and validation indices, each with the classes in their overall proportions."""
    if not config.folds:
        return hold_out(labels, config.val_fraction, config.split_seed)
    _require_enough(len(labels), config.folds, "data.folds", "examples")
    order = stratified_order(labels, config.split_seed)
    held = np.zeros(len(labels), bool)
    held[order[np.argsort(labels[order], kind="stable")][config.fold :: config.folds]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def by_group(
    config: DataConfig, labels: NDArray[Any], groups: NDArray[Any]
) -> tuple[Indices, Indices]:
    """No group has rows on both sides. Groups are stratified by the class of their first row."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    _require_enough(len(firsts), config.folds or 2, "data.group", "different values")
    ranks = np.argsort(stratified_order(labels[firsts], config.split_seed))[numbers]
    shares = np.arange(1, config.folds) / config.folds if config.folds else [config.val_fraction]
    held = _blocks(ranks, shares) == config.fold
    return np.flatnonzero(~held), np.flatnonzero(held)


def by_time(config: DataConfig, times: NDArray[Any]) -> tuple[Indices, Indices]:
    """Validation follows training. Of K + 1 periods, fold k validates on period k + 1."""
    distinct, ranks = np.unique(times, return_inverse=True)
    periods = (config.folds or 1) + 1
    _require_enough(len(distinct), periods, "data.time", "different times")
    shares = np.arange(1, periods) / periods if config.folds else [1 - config.val_fraction]
    period = _blocks(ranks, shares)
    return np.flatnonzero(period <= config.fold), np.flatnonzero(period == config.fold + 1)


def _blocks(ranks: NDArray[Any], shares: Any) -> NDArray[Any]:
    """Each row's block. Cuts lie between ranks, near these shares of the rows. None is empty."""
    ends, cuts = np.bincount(ranks).cumsum() / len(ranks), [0]
    for number, share in enumerate(shares):
        nearest = int(np.abs(ends - share).argmin()) + 1
        cuts.append(min(max(nearest, cuts[-1] + 1), len(ends) - len(shares) + number))
    return np.asarray(np.searchsorted(cuts[1:], ranks, "right"))


def _require_enough(count: int, parts: int, key: str, noun: str) -> None:
    if count < parts:
        raise BadInput(f"{key}: the split needs at least {parts} {noun}, and the data has {count}.")


def limited(indices: Indices, labels: NDArray[Any], limit: int | None, seed: int) -> Indices:
    if limit is None or limit >= len(indices):
        return indices
    return np.sort(indices[stratified_order(labels[indices], seed)[:limit]])
