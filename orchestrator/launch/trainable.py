"""The Ray Tune actor that works on jobs."""

import pickle
import time
from typing import Any

from ray import tune

from orchestrator.trial.events import EpochSaved, Progress
from orchestrator.trial.worker import work

# A round trip to the driver costs milliseconds, so fast epochs share one.
_REPORT_SECONDS = 0.5


class JobTrainable(tune.Trainable):
    """Uses none of Tune's checkpoints: a job goes on from its runs' own folders."""

    def setup(self, config: dict[str, Any]) -> None:
        self._job, share = pickle.loads(config["order"])
        self._events = work(self._job, share)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        events: list[Any] = []
        deadline, done = time.monotonic() + _REPORT_SECONDS, True
        for event in self._events:
            events.append(event)
            epoch_over = isinstance(event, EpochSaved) and not event.more_follow
            late = isinstance(event, Progress | EpochSaved) and time.monotonic() > deadline
            if (epoch_over and self._job.lockstep) or late:
                done = False
                break
        # As bytes, which Tune neither flattens nor copies piece by piece.
        return {"events": pickle.dumps(events), "done": done}
