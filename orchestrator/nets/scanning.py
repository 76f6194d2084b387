"""What all recurrent layers share: direction, stacking, and padded batches.

A cell is a module that runs forwards over whole sequences. It takes a list of N,T,... tensors
and a list of given initial states, and yields a list of N,T,... tensors.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import Built, Layer, Site
from orchestrator.schema import Count, Fraction

Role = Literal["sequence", "state", "lengths"]


class ScanModule(nn.Module):
    """Padding always trails when a cell sees it, so it reaches no real step and needs no mask."""

    def __init__(self, cells: list[nn.Module], roles: list[Role], layer: "Scan") -> None:
        super().__init__()
        self.cells = nn.ModuleList(cells)
        self.dropout = nn.Dropout(layer.dropout)
        self.roles, self.reversals, self.keep = roles, layer.reversals, layer.keep

    def forward(self, inputs: Any) -> Any:
        parts = [inputs] if isinstance(inputs, Tensor) else inputs
        sequences, states, counts = (
            [part for part, its in zip(parts, self.roles, strict=True) if its == role]
            for role in ("sequence", "state", "lengths")
        )
        lengths = counts[0].reshape(-1).long() if counts else None
        sequences = [_unpadded(x, lengths) for x in sequences]
        for first in range(0, len(self.cells), len(self.reversals)):
            if first:
                sequences = [self.dropout(x) for x in sequences]
            sides = [
                self._run(index, reverse, sequences, states, lengths)
                for index, reverse in enumerate(self.reversals, first)
            ]
            sequences = sides[0] if len(sides) == 1 else self._joined(sides, first)
        return sequences[0] if len(sequences) == 1 else sequences

    def _run(
        self,
        index: int,
        reverse: bool,
        sequences: list[Tensor],
        states: list[Tensor],
        lengths: Tensor | None,
    ) -> list[Tensor]:
        if reverse:
            sequences = [_reversed(x, lengths) for x in sequences]
        if len(self.cells) > 1:
            states = [state[:, index] for state in states]
        outputs = [_unpadded(y, lengths) for y in self.cells[index](sequences, states)]
        if self._drops_time(index):
            return [_last(y, lengths) for y in outputs]
        return [_reversed(y, lengths) for y in outputs] if reverse else outputs

    def _joined(self, sides: list[list[Tensor]], index: int) -> list[Tensor]:
        features = 1 if self._drops_time(index) else 2
        return [torch.cat(pair, features) for pair in zip(*sides, strict=True)]

    def _drops_time(self, index: int) -> bool:
        return self.keep == "last" and index >= len(self.cells) - len(self.reversals)


def _unpadded(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x
    padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill(padding.view(*padding.shape, *[1] * (x.dim() - 2)), 0)


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each example's real steps in reverse order, with its padding still behind them."""
    if lengths is None:
        return x.flip(1)
    steps, ends = torch.arange(x.shape[1], device=x.device), lengths[:, None]
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return x[rows, torch.where(steps < ends, ends - 1 - steps, steps)]


def _last(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x[:, -1] if lengths is None else x[torch.arange(x.shape[0]).to(lengths), lengths - 1]


class Scan(Layer):
    depth: Count = 1
    direction: Literal["forward", "reverse", "both"] = "forward"
    # Between the levels of a stack.
    dropout: Fraction = 0.0
    keep: Literal["all", "last"] = "all"

    @property
    def reversals(self) -> list[bool]:
        """For each cell of a level, whether it runs backwards."""
        return {"forward": [False], "reverse": [True], "both": [False, True]}[self.direction]

    def widened(self, output: Dims) -> Dims:
        """One step of a level's output, given one step of a cell's."""
        return (output[0] * len(self.reversals), *output[1:])

    def assemble(
        self,
        cells: list[nn.Module],
        roles: list[Role],
        steps: int,
        outputs: Sequence[Dims],
        site: Site,
    ) -> Built:
        if self.dropout and self.depth == 1:
            site.fail(
                "acts between stacked levels, and depth is 1. Use a dropout layer.", "dropout"
            )
        shapes: list[Shape] = [(steps, *dims) if self.keep == "all" else dims for dims in outputs]
        return ScanModule(cells, roles, self), shapes[0] if len(shapes) == 1 else shapes


def require_lengths(dims: Dims, site: Site) -> None:
    if dims not in ((), (1,)):
        site.fail(f"needs lengths shaped N or Nx1, but Nx{describe(dims)} came in.")
