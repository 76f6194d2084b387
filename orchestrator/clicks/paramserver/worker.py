"""A worker computes gradients on its share of each epoch. It holds no rows between steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from orchestrator.cards import hide_cards
from orchestrator.clicks.data.split import ClickSplit
from orchestrator.clicks.layers import Lookup, TableModule, lookups_for, tables_of
from orchestrator.clicks.paramserver.clock import EpochPlan
from orchestrator.clicks.paramserver.dense_server import as_one_vector, trainable
from orchestrator.clicks.paramserver.link import Link, Pull, Servers
from orchestrator.clicks.paramserver.settings import Settings
from orchestrator.clicks.sparse_table import Floats
from orchestrator.clicks.task import ClickMeter
from orchestrator.data.dataset import Batch
from orchestrator.seeds import derive_seed
from orchestrator.training.engine import Setup, Tensors
from orchestrator.training.hardware import claim


@dataclass(frozen=True)
class Report:
    clicked: Floats
    passed: Floats
    # For each step, by how many steps the oldest weights that it read were behind.
    staleness: list[float]
    buffers: Tensors
    diverged: bool


class _Prepared(NamedTuple):
    batch: Batch
    lookups: list[Lookup]
    pull: Pull


def learning_rate(setup: Setup, plan: EpochPlan, batch: int) -> float:
    step = (plan.epoch - 1) * plan.batches + batch
    return setup.optim.lr * setup.schedule.factor(step, plan.batches, setup.train.epochs)


class Worker:
    def __init__(self, setup: Setup, config: Settings, rank: int) -> None:
        hide_cards()
        self._device = claim(max(int(config.worker_cpus), 1), gpu=False)
        self._setup, self._config, self._rank = setup, config, rank
        self._model, self._tables = setup.model.train(), tables_of(setup.model)
        self._weights, self._gradients = as_one_vector(trainable(self._model))

    def ready(self) -> None:
        """Returns once the worker has started."""

    def train(self, plan: EpochPlan, servers: Servers, buffers: Tensors) -> Report:
        for name, buffer in self._model.named_buffers():
            buffer.copy_(buffers[name])
        # The first worker draws what the local engine does.
        stream = (plan.epoch, self._rank) if self._rank else (plan.epoch,)
        torch.manual_seed(derive_seed(self._setup.seed, "dropout", *stream))
        link, meter = Link(servers, self._config, self._rank), ClickMeter(self._model)
        staleness, diverged = [], False
        # Pairing each batch with the next has that one's rows on their way during this step.
        for step, (now, _) in enumerate(pairwise(chain(self._prepared(plan, link), [None]))):
            assert now is not None
            dense = link.dense(step)
            floor, values = link.rows(now.pull)
            staleness.append(step - min(floor, dense.floor))
            self._weights[:] = dense.weights
            rows = list(map(TableModule.feed, self._tables, now.lookups, values))
            loss = meter.step(now.batch)
            if diverged := not math.isfinite(loss.item()):
                break
            self._backward(loss)
            rate = learning_rate(self._setup, plan, step * plan.workers + self._rank)
            link.push_dense(step, self._gradients.copy(), rate)
            updates = [
                lookup.update(cast(Tensor, row.grad), now.batch.targets)
                for lookup, row in zip(now.lookups, rows, strict=True)
            ]
            link.push_sparse(step, now.pull, updates)
        else:
            link.drain()
        return Report(*meter.logits(), staleness, dict(self._model.named_buffers()), diverged)

    def _prepared(self, plan: EpochPlan, link: Link) -> Iterator[_Prepared]:
        setup, split = self._setup, self._setup.dataset.train
        assert isinstance(split, ClickSplit)
        seed = derive_seed(setup.seed, "batches", plan.epoch)
        batches = split.share(setup.train.batch_size, seed, self._device, self._rank, plan.workers)
        for step, batch in enumerate(batches):
            lookups = lookups_for(self._tables, batch.inputs)
            yield _Prepared(batch, lookups, link.ask_for_rows(step, [x.ids for x in lookups]))

    def _backward(self, loss: Tensor) -> None:
        self._gradients[:] = 0
        loss.backward()
        if self._setup.train.clip_norm:
            nn.utils.clip_grad_norm_(self._model.parameters(), self._setup.train.clip_norm)
