"""Moves class scores and labels from one list of classes to another."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from orchestrator.errors import BadInput, nearest
from orchestrator.nets.fixed import RegroupModule


class ClassMap:
    """Classes match by name. `renames` gives a source class another name; several may share one."""

    def __init__(
        self, source: Sequence[str], target: Sequence[str], renames: Mapping[str, str] | None = None
    ) -> None:
        renames = renames or {}
        if repeated := [name for name, count in Counter(target).items() if count > 1]:
            raise BadInput(f"The new class list has '{repeated[0]}' twice.")
        for old, new in renames.items():
            _require_known(old, source, "The class mapping renames", "model's classes")
            _require_known(new, target, "The class mapping gives the name", "new classes")
        self._source = [renames.get(name, name) for name in source]
        self._target = {name: number for number, name in enumerate(target)}

    @property
    def groups(self) -> list[list[int]]:
        """For each target class, the source classes that make it up."""
        members: dict[str, list[int]] = {}
        for number, name in enumerate(self._source):
            members.setdefault(name, []).append(number)
        for name in self._target:
            _require_known(name, members, "The new class list has", "model's classes")
        return [members[name] for name in self._target]

    def scores(self, scores: Tensor) -> Tensor:
        """For logits or log probabilities on the last axis. Merged classes add their chances."""
        regrouped: Tensor = RegroupModule(self.groups).to(scores.device)(scores)
        return regrouped

    def labels(self, labels: Tensor, missing: int | None = None) -> Tensor:
        """A label whose class is not in the target becomes `missing`, or else is refused."""
        if ((labels < 0) | (labels >= len(self._source))).any():
            raise BadInput(f"Labels should run from 0 to {len(self._source) - 1}.")
        numbers = [self._target.get(name, -1) for name in self._source]
        moved = torch.tensor(numbers, device=labels.device)[labels.long()]
        if missing is None and (moved < 0).any():
            name = self._source[int(labels[moved < 0][0])]
            raise BadInput(f"The class '{name}' is not among the new classes.")
        return moved.masked_fill(moved < 0, missing or 0)


def _require_known(name: str, names: Collection[str], subject: str, noun: str) -> None:
    if name not in names:
        guess = nearest(name, names)
        hint = f"Did you mean '{guess}'?" if guess else f"They begin {', '.join([*names][:10])}."
        raise BadInput(f"{subject} '{name}', which is not among the {noun}. {hint}")
