"""What weights were trained on, so that no score is taken from the same examples."""

import base64
import filecmp
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from orchestrator.data.dataset import DataConfig, Dataset, Split
from orchestrator.data.own import OwnData
from orchestrator.errors import BadInput
from orchestrator.schema import Config
from orchestrator.trees import TARGET, Tree

# For a checkpoint to keep, and for splits that are both at hand.
_KEPT, _COMPARED = 512, 65_536
_ALL = 2**64 - 1
# Published splits share a few examples, and texts share licences, quotations and refrains.
_TOLERATED_SHARE, _TOLERATED_SHARE_OF_TEXT = 0.01, 0.2
_SIGNIFICANCE = 1e-3
# Another value of these holds other examples out, and so does a larger one of the fractions.
_CHOOSING = ("split_seed", "folds", "fold", "group", "time")
_FRACTIONS = ("val_fraction", "test_fraction")
_OWN_VALIDATION = ("val_path", "val")
_WAY_OUT = "data.allow_overlap=true scores them anyway."


class Sample(Config):
    """Of the examples that a split has only once. Copies of the others are to be expected."""

    # It has all those whose hash is at most this, by their low 32 bits in base64.
    bound: str
    hashes: str
    # At most how likely a new example is to equal one by chance, as Good and Turing estimate it.
    chance: float

    @classmethod
    def of(cls, split: Split, size: int = _KEPT) -> Self | None:
        if (hashes := split.hashes) is None or not len(hashes):
            return None
        distinct, counts = np.unique(hashes, return_counts=True)
        single, pairs = distinct[counts == 1], int((counts == 2).sum())
        bound = single[size - 1] if len(single) > size else _ALL
        return cls(
            bound=f"{bound:x}",
            hashes=base64.b64encode(single[:size].astype("<u4").tobytes()).decode(),
            chance=2 * (pairs + 2 * math.sqrt(pairs) + 1) / len(hashes),
        )

    def share_of(self, split: Split) -> float:
        """How much of that split is in this one. 0 unless it is more than chance gives."""
        if (hashes := split.hashes) is None:
            return 0
        bound = int(self.bound, 16)
        drawn = hashes[hashes <= np.uint64(bound)].astype("<u4")
        hits = len(np.intersect1d(drawn, np.frombuffer(base64.b64decode(self.hashes), "<u4")))
        # Where a few examples make up most of the data, fewer than their share are drawn.
        expected = self.chance * max(len(drawn), len(hashes) * bound / 2**64)
        tolerated = _TOLERATED_SHARE_OF_TEXT if split.is_running_text else _TOLERATED_SHARE
        if hits <= expected + tolerated * len(drawn):
            return 0
        if bound < _ALL:  # A sample may have more than its part of those that are tolerated.
            expected += tolerated * len(drawn)
        # Of so many or more, under a Poisson distribution.
        chance = torch.special.gammainc(torch.tensor(float(hits)), torch.tensor(expected))
        return hits / len(drawn) if chance < _SIGNIFICANCE else 0


class TrainedOn(Config):
    """One run's training data."""

    fingerprint: str
    place: str
    # The keys that chose its validation split.
    split: dict[str, Any]
    # It decides nothing: another label may be the same thing, or follow from it.
    label: str
    # Whether it trained on the validation split too.
    all_data: bool
    sample: Sample | None = None

    @classmethod
    def of(cls, data: Tree, fingerprint: str, all_data: bool, train: Split | None = None) -> Self:
        """`data` is its config."""
        split = {key: data.get(key) or None for key in (*_CHOOSING, *_FRACTIONS)}
        return cls(
            fingerprint=fingerprint.partition("-")[0],  # What follows tells folds apart.
            place=_place(data),
            split=split | {"own": any(data.get(key) is not None for key in _OWN_VALIDATION)},
            label=" ".join(str(data.get("label") or "").casefold().split()),
            all_data=all_data,
            sample=None if train is None else Sample.of(train),
        )

    def is_same_data(self, other: Self) -> bool:
        return self.fingerprint == other.fingerprint or self.place == other.place

    def moved_split(self, now: Self) -> str | None:
        """The key by which `now` would validate on some of these training examples."""
        before, after = self.split, now.split
        if before["own"]:
            return None if after["own"] else "its own validation split"
        keys = [key for key in _CHOOSING if after[key] != before[key] and not after["own"]]
        keys += [key for key in _FRACTIONS if (after[key] or 0) > (before[key] or 0)]
        unset = {"split_seed": 0, "fold": 0, "test_fraction": 0}
        shown = (f"data.{key}={before[key] or unset.get(key, 'null')}" for key in keys)
        return " ".join(shown) or None


def _place(data: Tree) -> str:
    """Where the examples come from. A digest, since a checkpoint's paths are nobody's business."""
    ours = (*OwnData.OWN_KEYS, "name", "task")
    call = {key: data[key] for key in data if key not in ours} if TARGET in data else None
    place = [data.get("path") or data.get("name"), data.get("sheet"), call]
    return hashlib.sha256(json.dumps(place, sort_keys=True, default=str).encode()).hexdigest()[:16]


def has_learnt_validation(earlier: Sequence[TrainedOn], data: DataConfig, fingerprint: str) -> bool:
    now = TrainedOn.of(data.to_tree(), fingerprint, all_data=False)
    return any(run.all_data and run.is_same_data(now) for run in earlier)


def require_apart(data: DataConfig, dataset: Dataset, validates: bool) -> None:
    """Refuses data to train on whose validation or test split repeats its training examples."""
    train, sample = dataset.train, Sample.of(dataset.train, _COMPARED)
    for name, split in _scored(dataset, validates):
        if name in dataset.held_out:
            continue
        if sample and (share := sample.share_of(split)):
            problem = f"about {share:.0%} of the {name} split is in the training split too"
        elif split.repeats(train) or _is_training_file(data, dataset, name, validates):
            problem = f"the {name} split is the training data"
        else:
            continue
        raise BadInput(
            f"{_key_of(data, name)}: {problem}, so its scores would flatter. Give other "
            f"examples. {_WAY_OUT}"
        )


def require_unseen(
    earlier: Sequence[TrainedOn], data: DataConfig, dataset: Dataset, validates: bool
) -> None:
    """Refuses to score weights on what the `earlier` runs trained them on."""
    tree = data.to_tree()
    now = TrainedOn.of(tree, dataset.fingerprint, all_data=False)
    for run in earlier:
        if run.is_same_data(now) and validates:
            if run.all_data:
                raise BadInput(
                    "reload: these weights were trained on the validation split too. Go on with "
                    f"train.all_data=true, or reload a run without it. {_WAY_OUT}"
                )
            if before := run.moved_split(now):
                raise BadInput(
                    f"reload: these weights were trained on this data with {before}, so another "
                    "split (or sweep.folds) would validate on their training examples. Keep that, "
                    f"or start from fresh weights with `retrain`. {_WAY_OUT}"
                )
        for name, split in _scored(dataset, validates):
            if name in dataset.held_out and run.sample and run.sample == Sample.of(dataset.train):
                continue  # It was held out from those weights too.
            path = tree.get(f"{name}_path")
            if run.sample and (share := run.sample.share_of(split)):
                problem = f"about {share:.0%} of the {name} split"
            elif not run.sample and path and run.place == _place(tree | {"path": path}):
                problem = str(path)
            else:
                continue
            raise BadInput(
                f"{_key_of(data, name)}: the weights were trained on {problem}, so its scores "
                f"would flatter. Give only examples that are new to them. {_WAY_OUT}"
            )


def _scored(dataset: Dataset, validates: bool) -> Iterator[tuple[str, Split]]:
    if validates and dataset.val is not dataset.test:
        yield "val", dataset.val
    if dataset.test is not None:
        yield "test", dataset.test


def _key_of(data: DataConfig, split: str) -> str:
    keys = (f"{split}_path", split, "path")
    return next((f"data.{key}" for key in keys if getattr(data, key, None) is not None), "data")


def _is_training_file(data: DataConfig, dataset: Dataset, name: str, validates: bool) -> bool:
    """A sample cannot tell where every example has copies, or where there are no hashes."""
    splits = dataset.train, dataset.val, getattr(dataset, name)
    train, val, scored = (None if s.is_running_text else s.hashes for s in splits)
    if train is not None and val is not None and scored is not None:
        whole = np.concatenate([train, val]) if validates else train
        return len(whole) == len(scored) and np.array_equal(np.sort(whole), np.sort(scored))
    if not (data.path and (other := getattr(data, f"{name}_path", None))):
        return False
    first, second = Path(data.path), Path(other)
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
