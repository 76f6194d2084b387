"""The trials of one configuration: one for each seed, on each fold of `sweep.folds`.

The rest of a sweep knows only that a configuration is repeated. A dataset cuts its own folds.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree, assign, lookup

_FOLD_KEYS = ("data.folds", "data.fold")


@dataclass(frozen=True)
class Repeat:
    # From the configuration's own seed.
    seed_offset: int = 0
    fold: int | None = None

    @classmethod
    def all(cls, settings: SweepConfig, confirms: bool) -> list[Self]:
        """Those of the search, or those on fresh seeds that confirm a leader."""
        first, count = (settings.seeds, settings.confirm_seeds) if confirms else (0, settings.seeds)
        folds = range(settings.folds) if settings.folds else [None]
        return [cls(offset, fold) for offset in range(first, first + count) for fold in folds]

    @classmethod
    def of(cls, trial: StoredRun, first_seed: int = 0) -> Self:
        info = trial.record.trial
        return cls(trial.record.config["seed"] - first_seed, info.fold if info else None)

    @property
    def data(self) -> Hashable:
        """Equal for repeats that train on the same data."""
        return self.fold or 0

    @property
    def marks(self) -> dict[str, int]:
        """What its trial's name and `TrialInfo` have besides the seed."""
        return {} if self.fold is None else {"fold": self.fold}

    def choose_data(self, tree: Tree) -> None:
        """In place, in a point's config."""
        if not (folds := (tree.get("sweep") or {}).get("folds")):
            return
        if not (trainable := trainable_of(tree)).CAN_FOLD:
            raise BadInput(
                f"sweep.folds: {trainable.NOUN} loads its own data, which the sweep cannot cut "
                "into folds. Let it cross-validate, and report the mean."
            )
        assign(tree, "data.folds", folds)
        assign(tree, "data.fold", self.fold or 0)


FIRST = Repeat()


def refuse_sweeping(key: str, settings: SweepConfig) -> None:
    """A key that the repeats set."""
    if key in _FOLD_KEYS and settings.folds:
        raise BadInput(f"{key}: sweep.folds chooses the folds. Give just one.")
    if key == "seed" and (settings.seeds > 1 or settings.confirm):
        raise BadInput("seed: sweep.seeds and sweep.confirm choose the seeds. Give just one.")


def data_overrides(trial: StoredRun) -> Tree:
    """Those with which a single run gets this trial's data."""
    if trial.info.fold is None:
        return {}
    return {"data.folds": lookup(trial.record.config, "data.folds"), "data.fold": trial.info.fold}


def whole_data(section: Tree) -> Tree:
    """A trial's `data` section without the part that its repeat chose."""
    return {key: value for key, value in section.items() if f"data.{key}" not in _FOLD_KEYS}


def is_incomplete(trials: Iterable[StoredRun], objective: Objective) -> bool:
    """A mean that lacks a fold is not comparable, since the folds differ in how hard they are."""
    return any(t.info.fold is not None and not math.isfinite(t.score(objective)) for t in trials)


def words_for(trial: StoredRun, fresh: bool) -> tuple[str, str]:
    """What a verdict calls the repeats of this trial's sweep, and the noise between them."""
    if trial.info.fold is None:
        return "fresh seeds" if fresh else "seeds", "seed noise"
    return "folds of fresh seeds" if fresh else "folds", "the noise between folds"
