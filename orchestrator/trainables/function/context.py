"""What the user's own training function is given besides its config."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from orchestrator.data.dataset import Dataset
from orchestrator.seeds import derive_seed
from orchestrator.usercode.randomness import seed_everything


@dataclass
class Context:
    device: torch.device
    seed: int
    # What the `data` section describes, for a function that wants it.
    dataset: Dataset
    # Files written here are copied to MLflow.
    artifacts: Path
    # The epochs that are done: as of the restored state at first, and one more for each report.
    epoch: int
    _total_epochs: int
    _load: Callable[[], Any] = field(repr=False)
    _deliver: Callable[[Mapping[str, SupportsFloat], Any, int | None], None] = field(repr=False)

    # The function takes its epochs from `epochs()`.
    _counts_for_it: bool = field(default=False, repr=False)

    def restore(self) -> Any:
        """The last state that was reported, or None in a new run. Its tensors are on the CPU."""
        return self._load()

    def epochs(self) -> Iterator[int]:
        """The epochs that remain, from 1. Each seeds the global generators, for an exact resume."""
        self._counts_for_it = True
        for epoch in range(self.epoch + 1, self._total_epochs + 1):
            seed_everything(derive_seed(self.seed, "epoch", epoch))
            yield epoch

    def report(
        self, metrics: Mapping[str, SupportsFloat], state: Any = None, *, epoch: int | None = None
    ) -> None:
        """Ends an epoch, and saves `state` if there is one.

        A function that resumes from files of its own says which `epoch` this is.
        If the run is to stop or pause, this raises an exception that is not to be caught.
        """
        self.epoch += 1
        self._deliver(metrics, state, epoch)
