"""Trains a job's runs as one stacked model. Each keeps its own folder, as if it trained alone."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack

import torch

from orchestrator.config import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.store.folders import Ending
from orchestrator.training.engine import Setup
from orchestrator.training.local import LocalEngine
from orchestrator.training.stacked import Member, train_stacked_epoch
from orchestrator.trial.build import build_network, build_setup
from orchestrator.trial.events import EpochSaved, Event, Job, Notice, RunEnded
from orchestrator.trial.ledger import Ledger
from orchestrator.trial.run import conclude, dataset_of, divergence, recovered, timed, validated


def train_fused(job: Job, device: torch.device) -> Generator[Event, None, bool]:
    """Returns False after an error, so that the runs go on alone and only the faulty one fails."""
    # A resume may have added the key to a sweep that began fused.
    if any(run.config.get("checkpoint", {}).get("every_minutes") for run in job.runs):
        return False
    try:
        with ExitStack() as locks:
            ledgers = []
            for run in job.runs:
                locks.enter_context(run.folder.writing())
                if run.folder.outcome() is None:
                    ledgers.append(Ledger(run.folder, RunConfig.parse(run.config)))
                else:
                    yield RunEnded(run.folder)
            if ledgers:
                setup = build_setup(ledgers[0].config, dataset_of(ledgers[0]), device)
                yield from _Stack(setup, job.until_epoch).train(ledgers)
    except Exception as error:
        yield Notice(f"{len(job.runs)} fused trials go on one by one, after: {error!r}")
        return False
    return True


class _Stack:
    def __init__(self, setup: Setup, until_epoch: int | None) -> None:
        self._setup, self._until_epoch = setup, until_epoch
        # Members are evaluated one by one, so that `eval` reproduces their metrics exactly.
        self._evaluator = LocalEngine(setup)
        self._members: dict[Ledger, Member] = {}

    def train(self, ledgers: list[Ledger]) -> Iterator[Event]:
        for ledger in ledgers:
            self._members[ledger] = yield from _restored(ledger, self._setup.dataset)
        while True:
            for ledger in list(self._members):
                if ending := ledger.reason_to_end():
                    yield from self._end(ledger, ending)
            done = min((ledger.epoch for ledger in self._members), default=None)
            if done is None or (self._until_epoch is not None and done >= self._until_epoch):
                return
            # After a crash between two members' saves, those that are behind catch up first.
            yield from self._epoch([ledger for ledger in self._members if ledger.epoch == done])

    def _epoch(self, ledgers: list[Ledger]) -> Iterator[Event]:
        members, dataset = [self._members[ledger] for ledger in ledgers], self._setup.dataset
        steps = train_stacked_epoch(self._setup, members, ledgers[0].epoch + 1)
        trained, seconds = yield from timed(steps, ledgers[0])
        saved = []
        for ledger, member, own in zip(ledgers, members, trained, strict=True):
            self._evaluator.restore(member.weights)
            metrics = validated(own, seconds / len(members), self._evaluator, dataset)
            if ending := divergence(metrics, ledger):
                yield from self._end(ledger, ending)
            else:
                ledger.save_epoch(metrics, dataset, member.weights, member.training_state)
                saved.append(ledger)
        for ledger in saved:
            yield EpochSaved(ledger.folder, ledger.history[-1], more_follow=ledger is not saved[-1])

    def _end(self, ledger: Ledger, ending: tuple[Ending, str | None]) -> Iterator[Event]:
        del self._members[ledger]
        yield from conclude(ledger, self._evaluator, self._setup.dataset, ending)
        yield RunEnded(ledger.folder)


def _restored(ledger: Ledger, dataset: Dataset) -> Generator[Event, None, Member]:
    config = ledger.config
    checkpoint = yield from recovered(ledger)
    if source := checkpoint or ledger.start:
        weights = source.weights()
    else:
        weights = build_network(config, dataset.info).module.state_dict()
    state = checkpoint.training_state() if checkpoint else {}
    return Member(config.seed, config.optim, config.schedule, weights, state)
