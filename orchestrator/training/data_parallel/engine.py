"""The engine in the trial's process, which leads the workers and computes nothing itself."""

import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, cast

from orchestrator.data.dataset import Split
from orchestrator.training.data_parallel.worker_group import WorkerGroup
from orchestrator.training.engine import Engine, Metrics, MidEpoch, Past, Setup, Step, Tensors

# The workers train for about this long between two words with this process.
_STRETCH_SECONDS = 0.5


class ParallelEngine(Engine):
    def __init__(
        self,
        setup: Setup,
        group: WorkerGroup,
        make_setup: Callable[[], Setup],
        pause_seconds: float,
    ) -> None:
        """Each worker calls `make_setup`. An epoch yields every `pause_seconds`, or sooner."""
        self._dataset, self._group, self._make_setup = setup.dataset, group, make_setup
        self._stretch_seconds, self._stretch = min(pause_seconds, _STRETCH_SECONDS), 1
        # It has the weights of the last `restore`.
        self.model = setup.model
        self._training_state: Tensors | None = None
        self._mid_epoch: MidEpoch | None = None
        self._started = False

    @property
    def _workers(self) -> WorkerGroup:
        """Started on first use, which a run that is paused or has diverged never comes to."""
        if not self._started:
            self._started = True
            self._group.start(self._make_setup)
            self._send()
        return self._group

    def take_notices(self) -> list[str]:
        notices, self._group.notices = self._workers.notices, []
        return notices

    def train_epoch(self, epoch: int) -> Generator[Step, None, Metrics]:
        mid_epoch, self._mid_epoch = self._mid_epoch, None
        reached: Step | Metrics = self._workers.all("begin", epoch, mid_epoch)[0]
        while isinstance(reached, Step):
            yield reached
            began = time.perf_counter()
            reached = self._workers.all("advance", self._stretch)[0]
            if isinstance(reached, Step):
                fitting = self._stretch * self._stretch_seconds / (time.perf_counter() - began)
                self._stretch = max(min(int(fitting), 8 * self._stretch), 1)
        return reached

    def recall(self, past: Past) -> None:
        self._workers.all("ask", "recall", past)

    def evaluate(self, split: Split) -> Metrics:
        """Each worker has loaded the dataset for itself."""
        name = next(n for n in ("val", "test", "train") if getattr(self._dataset, n) is split)
        return cast(Metrics, self._workers.all("evaluate", name)[0])

    def weights(self) -> Tensors:
        return cast(Tensors, self._ask_first("weights"))

    def training_state(self) -> Tensors:
        return cast(Tensors, self._ask_first("training_state"))

    def artifacts(self) -> dict[str, bytes]:
        return cast(dict[str, bytes], self._ask_first("artifacts"))

    def take_step_metrics(self) -> list[Metrics]:
        return cast(list[Metrics], self._workers.all("ask", "take_step_metrics")[0])

    def snapshot(self) -> tuple[Tensors, Tensors, MidEpoch]:
        weights, state, first = self._ask_first("snapshot")
        each = [mid_epoch.workers[0] for mid_epoch in self._workers.all("ask", "mid_epoch")]
        return weights, state, replace(first, workers=each)

    def go_on_from(self, mid_epoch: MidEpoch) -> None:
        self._mid_epoch = mid_epoch

    def restore(self, weights: Tensors, training_state: Tensors | None = None) -> None:
        self.model.load_state_dict(weights)
        self._training_state = training_state
        if self._started:
            self._send()

    def close(self) -> None:
        self._group.close()

    def _send(self) -> None:
        state, self._training_state = self._training_state, None
        self._group.all("ask", "restore", self.model.state_dict(), state)

    def _ask_first(self, method: str) -> Any:
        return self._workers.first("ask", method)
