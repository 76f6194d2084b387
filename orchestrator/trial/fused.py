"""Trains a job's runs as one stacked model. Each keeps its own folder, as if it trained alone."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.engines.engine import Setup
from orchestrator.engines.fused.engine import Member, train_stacked_epoch
from orchestrator.engines.local import LocalEngine
from orchestrator.store.folders import Ending
from orchestrator.trial.build import build_network, build_setup
from orchestrator.trial.events import EpochSaved, Event, Job, Notice, RunEnded
from orchestrator.trial.recorder import Recorder
from orchestrator.trial.run import conclude, dataset_of, divergence, recovered, timed, validated


def train_fused(job: Job, device: torch.device) -> Generator[Event, None, bool]:
    """Returns False after an error, so that the runs go on alone and only the faulty one fails."""
    # A resume may have added the key to a sweep that began fused.
    if any(run.config.get("checkpoint", {}).get("every_minutes") for run in job.runs):
        return False
    try:
        with ExitStack() as locks:
            recorders = []
            for run in job.runs:
                locks.enter_context(run.folder.writing())
                if run.folder.outcome() is None:
                    recorders.append(Recorder(run.folder, RunConfig.parse(run.config)))
                else:
                    yield RunEnded(run.folder)
            if recorders:
                setup = build_setup(recorders[0].config, dataset_of(recorders[0]), device)
                yield from _Stack(setup, job.until_epoch).train(recorders)
    except Exception as error:
        yield Notice(f"{len(job.runs)} fused trials go on one by one, after: {error!r}")
        return False
    return True


class _Stack:
    def __init__(self, setup: Setup, until_epoch: int | None) -> None:
        self._setup, self._until_epoch = setup, until_epoch
        # Members are evaluated one by one, so that `eval` reproduces their metrics exactly.
        self._evaluator = LocalEngine(setup)
        self._members: dict[Recorder, Member] = {}

    def train(self, recorders: list[Recorder]) -> Iterator[Event]:
        for recorder in recorders:
            self._members[recorder] = yield from _restored(recorder, self._setup.dataset)
        while True:
            for recorder in list(self._members):
                if ending := recorder.reason_to_end():
                    yield from self._end(recorder, ending)
            done = min((recorder.epoch for recorder in self._members), default=None)
            if done is None or (self._until_epoch is not None and done >= self._until_epoch):
                return
            # After a crash between two members' saves, those that are behind catch up first.
            yield from self._epoch(
                [recorder for recorder in self._members if recorder.epoch == done]
            )

    def _epoch(self, recorders: list[Recorder]) -> Iterator[Event]:
        members, dataset = [self._members[recorder] for recorder in recorders], self._setup.dataset
        steps = train_stacked_epoch(self._setup, members, recorders[0].epoch + 1)
        trained, seconds = yield from timed(steps, recorders[0])
        saved = []
        for recorder, member, own in zip(recorders, members, trained, strict=True):
            self._evaluator.restore(member.weights)
            metrics = validated(own, seconds / len(members), self._evaluator, dataset)
            if ending := divergence(metrics, recorder):
                yield from self._end(recorder, ending)
            else:
                recorder.save_epoch(metrics, dataset, member.weights, member.training_state)
                saved.append(recorder)
        for recorder in saved:
            yield EpochSaved(
                recorder.folder, recorder.history[-1], more_follow=recorder is not saved[-1]
            )

    def _end(self, recorder: Recorder, ending: tuple[Ending, str | None]) -> Iterator[Event]:
        del self._members[recorder]
        yield from conclude(recorder, self._evaluator, self._setup.dataset, ending)
        yield RunEnded(recorder.folder)


def _restored(recorder: Recorder, dataset: Dataset) -> Generator[Event, None, Member]:
    config = recorder.config
    checkpoint = yield from recovered(recorder)
    if source := checkpoint or recorder.start:
        weights = source.weights()
    else:
        weights = build_network(config, dataset.info).module.state_dict()
    state = checkpoint.training_state() if checkpoint else {}
    return Member(config.seed, config.optim, config.schedule, weights, state)
