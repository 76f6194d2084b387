"""Fused trials: several runs train as one stacked model. Each keeps a folder of its own."""

from collections.abc import Generator

from orchestrator.nets.fitted import completed
from orchestrator.run.events import Event, WorkerResources
from orchestrator.run.recorder import Epoch, Recorder
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.build import initial_network
from orchestrator.trainables.builtin.runner import BuiltIn, timed
from orchestrator.trainables.pytorch import config_of
from orchestrator.training.engine import State
from orchestrator.training.stacking.trainer import Member, StackedTrainer


class Stacked(BuiltIn):
    """The engine only evaluates, one run at a time, so that `eval` gives the same metrics."""

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        self._members: dict[Recorder, Member] = {}
        # So all wait for the disk together. Each epoch stacks copies, and leaves these as they are.
        for run in runs if self.may_save_in_background else ():
            run.checkpointer.stage = lambda states: (states, lambda: None)

    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:
        config = config_of(run)
        if source := checkpoint or run.start:
            weights = completed(self.engine.model, source.weights())
        else:
            weights = initial_network(config, self.dataset).module.state_dict()
        state = checkpoint.training_state() if checkpoint else {}
        self._members[run] = Member(
            config.seed, config.optim, config.schedule, State(weights, state)
        )

    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        members = [self._members[run] for run in runs]
        steps = StackedTrainer(self.setup, members, runs[0].epoch + 1).train_members()
        trained, seconds = yield from timed(steps, runs[0])
        epochs = {}
        for run, member, own in zip(runs, members, trained, strict=True):
            self.engine.load_state_dict(State(member.state.weights))
            metrics = yield from self.validated(own, seconds / len(runs))
            epochs[run] = Epoch(metrics, member.state.weights, member.state.training)
        return epochs
