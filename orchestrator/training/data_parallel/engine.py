"""The engine in the trial's process, which leads the workers and computes nothing itself."""

import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, cast

from orchestrator.data.dataset import Split
from orchestrator.training.data_parallel.worker_group import WorkerGroup
from orchestrator.training.engine import NO_PAST, Engine, Metrics, Past, Position, Setup, State
from orchestrator.waiting import Waiting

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
        # It has the weights that were last loaded.
        self.model = setup.model
        self._unsent = State({})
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
        return [*notices, *self._ask_first("take_notices")]

    def train_epoch(self, epoch: int, past: Past = NO_PAST) -> Generator[Position, None, Metrics]:
        reached: Position | Metrics = self._workers.all("begin", epoch, past)[0]
        while isinstance(reached, Position):
            yield reached
            began = time.perf_counter()
            reached = self._workers.all("advance", self._stretch)[0]
            if isinstance(reached, Position):
                fitting = self._stretch * self._stretch_seconds / (time.perf_counter() - began)
                self._stretch = max(min(int(fitting), 8 * self._stretch), 1)
        return reached

    def evaluate(self, split: Split) -> Generator[Waiting, None, Metrics]:
        """Each worker has loaded the dataset for itself."""
        yield from ()
        name = next(n for n in ("val", "test", "train") if getattr(self._dataset, n) is split)
        return cast(Metrics, self._workers.all("evaluate", name)[0])

    def artifacts(self) -> dict[str, bytes]:
        return cast(dict[str, bytes], self._ask_first("artifacts"))

    def take_step_metrics(self) -> list[Metrics]:
        return cast(list[Metrics], self._workers.all("ask", "take_step_metrics")[0])

    def state_dict(self) -> State:
        state: State = self._ask_first("state_dict")
        if state.mid_epoch is None:
            return state
        each = [mid_epoch.workers[0] for mid_epoch in self._workers.all("ask", "mid_epoch")]
        return replace(state, mid_epoch=replace(state.mid_epoch, workers=each))

    def load_state_dict(self, state: State) -> None:
        self.model.load_state_dict(state.weights)
        self._unsent = replace(state, weights={})
        if self._started:
            self._send()

    def close(self) -> None:
        self._group.close()

    def _send(self) -> None:
        state, self._unsent = replace(self._unsent, weights=self.model.state_dict()), State({})
        self._group.all("ask", "load_state_dict", state)

    def _ask_first(self, method: str) -> Any:
        return self._workers.first("ask", method)
