"""`checkpoint.every_minutes`: saves inside an epoch, and goes on from there."""

import math
import time
from collections.abc import Generator, Iterator

from orchestrator.run.events import Event, Notice
from orchestrator.run.recorder import Recorder
from orchestrator.training.engine import Engine, Metrics, MidEpoch, Step, TrainConfig
from orchestrator.usercode.packing import pack, unpack
from orchestrator.usercode.randomness import generators_kept

# In state.safetensors, beside what an epoch's checkpoint has there.
_TENSORS, _LAYOUT = "midway/", "midway_layout"


class MidEpochSaver:
    """For one epoch."""

    def __init__(self, recorder: Recorder, engine: Engine, train: TrainConfig) -> None:
        self._recorder, self._engine, self._train = recorder, engine, train
        # To add to the epoch's time: its training before a resume, less its saves.
        self.correction = 0.0

    def recover(self) -> Iterator[Event]:
        """Before the epoch, whether or not the key is still set."""
        recorder = self._recorder
        checkpoint, went_back = recorder.recover_mid_epoch()
        if went_back:
            yield Notice(went_back)
        if checkpoint is None:
            return
        state = checkpoint.training_state()
        own = {n.removeprefix(_TENSORS): state.pop(n) for n in [*state] if n.startswith(_TENSORS)}
        saved = unpack(own, state.pop(_LAYOUT))
        if saved["adoptions"] != self._adoptions():
            recorder.forget_mid_epoch()
            return
        mid_epoch, self.correction = MidEpoch(**saved["midway"]), saved["seconds"]
        self._engine.restore(checkpoint.weights(), state)
        self._engine.go_on_from(mid_epoch)
        place = f"step {mid_epoch.steps} of epoch {recorder.epoch + 1}"
        said = [] if went_back else [f"Run {recorder.folder.id} goes on after {place}."]
        key = "steps" if self._train.steps else "epochs"
        length = checkpoint.manifest.config["train"][key]
        if length != getattr(self._train, key):
            said.append(f"Those steps had the rates of train.{key}={length}.")
        if said:
            yield Notice(" ".join(said))

    def train_epoch(self) -> Generator[Step, None, Metrics]:
        steps = self._engine.train_epoch(self._recorder.epoch + 1)
        minutes = self._recorder.config.checkpoint.every_minutes
        return self._saving(steps, minutes * 60) if minutes else steps

    def _saving(
        self, steps: Generator[Step, None, Metrics], interval: float
    ) -> Generator[Step, None, Metrics]:
        began, due = None, math.inf
        while True:
            try:
                step = next(steps)
            except StopIteration as end:
                metrics: Metrics = end.value
                return metrics
            now = time.perf_counter()
            if began is None:
                began, due = now, now + interval
            elif now >= due:
                self._save(now - began + self.correction)
                self.correction -= time.perf_counter() - now
                # Counted from the end of a save, so that slow storage leaves time to train.
                due = time.perf_counter() + interval
            yield step

    def _save(self, seconds: float) -> None:
        weights, state, mid_epoch = self._engine.snapshot()
        saved = {"midway": vars(mid_epoch), "seconds": seconds, "adoptions": self._adoptions()}
        own, layout = pack(saved)
        state = state | {_TENSORS + name: t for name, t in own.items()} | {_LAYOUT: layout}
        with generators_kept():  # A storage library may draw from them.
            self._recorder.save_mid_epoch(mid_epoch.steps, weights, state)

    def _adoptions(self) -> int:
        """Steps that came before the trial adopted another's weights no longer count."""
        trial = self._recorder.record.trial
        return len(trial.adoptions) if trial else 0
