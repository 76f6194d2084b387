"""Flip, crop and cutout for a whole batch of N,H,W,C images at once."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.hashing import mix
from orchestrator.errors import BadInput
from orchestrator.schema import Config, Natural


class Augment(Config):
    # With `alternate`, an image that is mirrored in one epoch is not in the next.
    flip: bool | Literal["alternate"] = False
    # The furthest that an image is shifted, in pixels; the edge is mirrored into the gap.
    crop: Natural = 0
    # The side of a square that is filled with the mean colour.
    cutout: Natural = 0

    @property
    def active(self) -> bool:
        return bool(self.flip or self.crop or self.cutout)

    def check(self, example_shape: tuple[int, ...]) -> None:
        if self.active and len(example_shape) != 3:
            raise BadInput("data.augment: only images can be augmented. Turn it off.")
        for key, size in (("crop", self.crop), ("cutout", self.cutout)):
            if size and size >= min(example_shape[:2]):
                height, width = example_shape[:2]
                raise BadInput(
                    f"data.augment.{key}: {size} is too large for {height}x{width} images. "
                    "Use less than their side."
                )

    def draw(self, indices: Tensor, generator: torch.Generator, epoch: int | None) -> Tensor:
        """The random numbers that decide what happens to each of these images."""
        draws = torch.rand(len(indices), 5, generator=generator)
        if self.flip == "alternate" and epoch is not None:
            # The same in every epoch, so that a resume needs no state.
            first = torch.from_numpy((mix(indices.numpy().astype(np.uint64)) % 2).astype(np.int64))
            draws[:, 0] = (first + epoch) % 2
        return draws

    def gather(self, images: Tensor, indices: Tensor, draws: Tensor, fill: Tensor) -> Tensor:
        """`images[indices]`, augmented. One lookup selects, shifts and flips."""
        _, height, width, channels = images.shape
        flip, shift_y, shift_x, hole_y, hole_x = draws.unsqueeze(2).unbind(1)
        rows, columns = self._shifted(height, shift_y), self._shifted(width, shift_x)
        if self.flip:
            columns = torch.where(flip < 0.5, columns.flip(1), columns)
        pixels = ((indices[:, None] * height + rows) * width)[:, :, None] + columns[:, None, :]
        batch = images.view(-1, channels).index_select(0, pixels.view(-1))
        batch = batch.view(-1, height, width, channels)
        if self.cutout:
            hole = self._band(height, hole_y)[:, :, None] & self._band(width, hole_x)[:, None, :]
            batch = torch.where(hole[..., None], fill, batch)
        return batch

    def _shifted(self, side: int, draw: Tensor) -> Tensor:
        shift = (draw * (2 * self.crop + 1)).long() - self.crop
        positions = (torch.arange(side, device=draw.device) + shift).abs()
        return (side - 1) - (side - 1 - positions).abs()

    def _band(self, side: int, draw: Tensor) -> Tensor:
        start = (draw * (side - self.cutout + 1)).long()
        positions = torch.arange(side, device=draw.device)
        return (positions >= start) & (positions < start + self.cutout)
