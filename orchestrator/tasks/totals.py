"""Sums over steps in float64, which not every device has, without a wait at each step."""

import torch
from torch import Tensor

_MOST_PENDING = 1000


class Totals:
    """Of one float and some counts."""

    def __init__(self, counts: int) -> None:
        self._sums = torch.zeros(1 + counts, dtype=torch.float64)
        self._pending: list[tuple[Tensor, Tensor]] = []

    def add_step(self, value: Tensor, counts: Tensor) -> None:
        if len(self._pending) >= _MOST_PENDING:
            self.sums()
        self._pending.append((value, counts))

    def add_sums(self, sums: Tensor) -> None:
        self._sums = self.sums() + sums

    def sums(self) -> Tensor:
        if self._pending:
            columns = [
                torch.stack(part).cpu().double() for part in zip(*self._pending, strict=True)
            ]
            steps, self._pending = torch.column_stack(columns), []
            # In order, so that the sums do not depend on when this is called.
            steps[0] += self._sums
            self._sums = steps.cumsum(0)[-1].clone()
        return self._sums
