"""`checkpoint.every_minutes`: saves inside an epoch, and goes on from there."""

import math
import time
from collections.abc import Generator, Iterator
from typing import TypeAlias

from orchestrator.run.events import Event, Notice
from orchestrator.run.recorder import Recorder
from orchestrator.store.migrations import migrate_mid_epoch
from orchestrator.training.engine import (
    Engine,
    Metrics,
    MidEpoch,
    Past,
    Position,
    State,
    TrainConfig,
)
from orchestrator.usercode.randomness import generators_kept
from orchestrator.usercode.serialising import pack, unpack
from orchestrator.waiting import Waiting

# In state.safetensors, beside what an epoch's checkpoint has there.
_TENSORS, _LAYOUT = "midway/", "midway_layout"
_Epoch: TypeAlias = Generator[Position | Waiting, None, Metrics]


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
        if saved["adoptions"] != self._exploits():
            recorder.forget_mid_epoch()
            return
        mid_epoch, self.correction = MidEpoch(**saved["midway"]), saved["seconds"]
        migrate_mid_epoch(checkpoint.manifest.format_version, mid_epoch.workers)
        self._engine.load_state_dict(State(checkpoint.weights(), state, mid_epoch))
        place = f"step {mid_epoch.steps} of epoch {recorder.epoch + 1}"
        said = [] if went_back else [f"Run {recorder.folder.id} goes on after {place}."]
        key = "steps" if self._train.steps else "epochs"
        length = checkpoint.manifest.config["train"][key]
        if length != getattr(self._train, key):
            said.append(f"Those steps had the rates of train.{key}={length}.")
        if said:
            yield Notice(" ".join(said))

    def train_epoch(self, past: Past) -> _Epoch:
        steps = self._engine.train_epoch(self._recorder.epoch + 1, past)
        minutes = self._recorder.config.checkpoint.every_minutes
        return self._saving(steps, minutes * 60) if minutes else steps

    def _saving(self, steps: _Epoch, interval: float) -> _Epoch:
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
            elif now >= due and isinstance(step, Position):
                self._save(now - began + self.correction)
                self.correction -= time.perf_counter() - now
                # Counted from the end of a save, so that slow storage leaves time to train.
                due = time.perf_counter() + interval
            yield step

    def _save(self, seconds: float) -> None:
        state = self._engine.state_dict()
        assert state.mid_epoch is not None and state.training is not None
        saved = {
            "midway": vars(state.mid_epoch),
            "seconds": seconds,
            "adoptions": self._exploits(),
        }
        own, layout = pack(saved)
        own = {_TENSORS + name: t for name, t in own.items()} | {_LAYOUT: layout}
        with generators_kept():  # A storage library may draw from them.
            self._recorder.save_mid_epoch(
                state.mid_epoch.steps, state.weights, state.training | own
            )

    def _exploits(self) -> int:
        """Steps that came before the trial exploited another's weights no longer count."""
        trial = self._recorder.record.trial
        return len(trial.exploits) if trial else 0
