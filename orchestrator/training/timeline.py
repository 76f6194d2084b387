"""Where a run's updates lie: in which pass over the data, and before which report."""

import math

from orchestrator.data.dataset import Split
from orchestrator.training.engine import TrainConfig


class Timeline:
    """Steps are counted from 0 across the whole run."""

    def __init__(self, train: TrainConfig, split: Split) -> None:
        self._sizes, self._accumulate = split.sizes(train.batch_size), train.accumulate
        self.usual_size = self._sizes[0] if self._sizes else 0
        self.steps_per_pass = math.ceil(len(self._sizes) / train.accumulate)
        self.steps = train.steps or train.epochs * self.steps_per_pass
        self.passes = train.steps / self.steps_per_pass if train.steps else train.epochs
        self._every, self._last = train.eval_every or self.steps_per_pass, train.steps or math.inf

    def before_report(self, number: int, done: int | None = None) -> range:
        """The steps of report 1, 2, ... A run that was extended may have made one out of turn."""
        first = (number - 1) * self._every if done is None else done
        return range(first, int(min((first // self._every + 1) * self._every, self._last)))

    def sizes(self, step: int) -> list[int]:
        """Those of the batches that go into a step."""
        first = step % self.steps_per_pass * self._accumulate
        return self._sizes[first : first + self._accumulate]

    def examples(self, steps: range) -> int:
        return sum(sum(self.sizes(step)) for step in steps)
