"""The classes of the user's Dataset, whose numbers are to mean the same in every split."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from orchestrator.data.own.examples import IGNORED
from orchestrator.errors import BadInput


@dataclass(frozen=True)
class Labels:
    """Turns the targets of one split into class numbers. By default it changes nothing."""

    key: str = "data"
    # A task needs classes, so whole floats, single columns and one-hot rows are read as such.
    are_classes: bool = False
    one_hot: bool = False
    # In order, if they do not count from 0, as with -1 and 1.
    values: Tensor | None = None
    # The split's class n is called numbers[n].
    numbers: Tensor | None = None
    count: int | None = None

    def __call__(self, targets: Tensor) -> Tensor:
        if self.are_classes:
            targets = self._whole(targets)
        if self.values is not None:
            targets = torch.searchsorted(self.values, targets).where(targets != IGNORED, IGNORED)
        count = self.count if self.numbers is None else len(self.numbers)
        if count is None or (targets.is_floating_point() and self.numbers is None):
            return targets
        if targets.is_floating_point():
            raise BadInput(
                f"{self.key}: its classes must be renumbered, and its labels are floats."
            )
        counts = targets != IGNORED
        if len(outside := targets[counts & ((targets < 0) | (targets >= count))]):
            raise BadInput(
                f"{self.key}: it has the label {int(outside[0])}, but its {count} classes are "
                f"numbered from 0 to {count - 1}. A label of {IGNORED} is left out."
            )
        if self.numbers is None:
            return targets
        return self.numbers[targets * counts].where(counts, IGNORED)

    def renumbered(self, numbers: list[int]) -> Self:
        """What is class n so far is to be called numbers[n]."""
        if numbers == list(range(len(numbers))):
            return self
        new = torch.tensor(numbers)
        return replace(self, numbers=new if self.numbers is None else new[self.numbers])

    def _whole(self, targets: Tensor) -> Tensor:
        if targets.shape[1:] == (1,):
            targets = targets[:, 0]
        if self.one_hot and is_one_hot(targets):
            return targets.argmax(1)
        if targets.dim() == 1 and not targets.is_floating_point():
            return targets
        if targets.dim() == 1 and bool((targets.frac() == 0).all()):
            return targets.long()
        if not self.one_hot and are_probabilities(targets):
            return targets
        if targets.dim() == 1:
            found = f"such as {targets[targets.frac() != 0][0]:g}"
        else:
            found = f"of the shape {list(targets.shape[1:])}"
        raise BadInput(
            f"{self.key}: classification needs a class for each example, and it has labels "
            f"{found}. Give whole numbers or one-hot rows (and data.classes for many examples), "
            "or choose task=regression, or task=supervised with a task.loss."
        )


def are_probabilities(targets: Tensor) -> bool:
    if targets.dim() != 2 or targets.shape[1] < 2:
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-3).all())


def is_one_hot(targets: Tensor) -> bool:
    return are_probabilities(targets) and bool((targets.amax(1) == 1).all())


def matched_by_name(names: dict[str, list[str] | None]) -> tuple[list[str], dict[str, list[int]]]:
    """Those of the training split and then any others, and each split's numbers among them."""
    known, numbers = list(names["train"] or ()), {}
    for split, own in names.items():
        if not own or not known or own == known[: len(own)]:
            continue
        if not set(own) & set(known):
            raise BadInput(
                f"data.{split}: its classes ({', '.join(own[:10])}) are none of those that the "
                f"training split has ({', '.join(known[:10])})."
            )
        known += [name for name in own if name not in set(known)]
        place = {name: number for number, name in enumerate(known)}
        numbers[split] = [place[name] for name in own]
    return known, numbers
