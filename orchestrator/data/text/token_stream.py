"""A split that is one stream of tokens. An example is a window of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.cuda import upload
from orchestrator.data.dataset import Batch, Split
from orchestrator.data.hashing import hash_passages
from orchestrator.data.shards import WHOLE, Shard
from orchestrator.errors import BadInput

# The target beyond the end of the stream, which cross-entropy ignores.
NO_TARGET = -100
# Batches are prepared several at a time, up to this many tokens.
_BLOCK_TOKENS = 1 << 18


@dataclass(frozen=True)
class TokenStream(Split):
    """Each row of a batch goes on where the same row of the batch before it ended."""

    stream: NDArray[Any]
    # The vocabulary's id for each number in the stream.
    ids: NDArray[np.int64]
    window: int

    @property
    def _targets(self) -> int:
        return len(self.stream) - 1

    def __len__(self) -> int:
        return -(-self._targets // self.window)

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return hash_passages(self.stream, self.ids)

    @property
    def is_running_text(self) -> bool:
        return True

    def steps(self, batch_size: int) -> int:
        if steps := self._targets // batch_size // self.window:
            return steps
        fits = {"train.batch_size": self._targets // self.window}
        fits["data.window"] = self._targets // batch_size
        choices = [f"{key}={size}" for key, size in fits.items() if size]
        raise BadInput(
            f"train.batch_size: one batch of {batch_size} windows of {self.window} needs "
            f"{batch_size * self.window + 1:,} tokens, but the training text has "
            f"{len(self.stream):,}. Add text, or use at most "
            f"{' or '.join(choices) or f'train.batch_size=1 with data.window={self._targets}'}."
        )

    def sizes(self, batch_size: int) -> list[int]:
        return [batch_size] * self.steps(batch_size)

    def train_batches(
        self, batch_size: int, seed: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        starts = np.arange(batch_size) * (self._targets // batch_size)
        return self._batches(starts, self.steps(batch_size), device, shard)

    def eval_batches(
        self, batch_size: int, device: torch.device, shard: Shard = WHOLE
    ) -> Iterator[Batch]:
        """Drops no remainder: the last row is filled up with NO_TARGET."""
        steps = -(-len(self) // batch_size)
        return self._batches(np.arange(0, self._targets, steps * self.window), steps, device, shard)

    def joined(self, other: Split) -> Split:
        assert isinstance(other, TokenStream)
        return replace(self, stream=np.concatenate([self.stream, other.stream]))

    def _batches(
        self, starts: NDArray[Any], steps: int, device: torch.device, shard: Shard
    ) -> Iterator[Batch]:
        if not len(starts := starts[shard.rows(len(starts))]):
            return
        length = steps * self.window
        per_block = max(_BLOCK_TOKENS // (len(starts) * self.window), 1) * self.window
        for first in range(shard.skipped * self.window, length, per_block):
            places = starts[:, None] + np.arange(first, min(first + per_block, length) + 1)
            inputs = self.ids[self.stream[np.minimum(places, self._targets)]]
            targets = np.where(places > self._targets, NO_TARGET, inputs)
            windows = (
                upload(torch.from_numpy(part), device).split(self.window, 1)
                for part in (inputs[:, :-1], targets[:, 1:])
            )
            yield from map(Batch, *windows)
