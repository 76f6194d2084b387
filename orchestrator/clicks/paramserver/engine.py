"""Trains on Ray actors, and evaluates and saves a copy of the model in the trial's process."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
import torch

from orchestrator.clicks.layers import tables_of
from orchestrator.clicks.paramserver.actors import Actors
from orchestrator.clicks.paramserver.clock import EpochPlan
from orchestrator.clicks.paramserver.settings import Settings
from orchestrator.clicks.paramserver.worker import Report, learning_rate
from orchestrator.clicks.task import click_metrics
from orchestrator.data.dataset import Split
from orchestrator.errors import BadInput, WorkerLost
from orchestrator.training.engine import (
    NO_PAST,
    Engine,
    Metrics,
    Past,
    Position,
    Setup,
    State,
    Tensors,
)
from orchestrator.training.trainer import Trainer
from orchestrator.waiting import Waiting

_PROGRESS_SECONDS = 0.25
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)


class ParamServerEngine(Engine):
    def __init__(self, config: Settings, setup: Setup) -> None:
        if setup.train.precision not in ("auto", "fp32"):
            raise BadInput("train.precision: engine=paramserver trains in fp32. Leave it out.")
        self._config, self._setup, self._local = config, setup, Trainer(setup)
        self.model = self._local.model
        self._tables = [module.table for module in tables_of(self.model)]
        self._optimiser_state: Tensors = {}
        # Started by the first epoch: evaluation needs none.
        self._actors: Actors | None = None
        # The rows of each table on each shard, while the servers are ahead of `model`.
        self._uncollected: list[list[int]] = []

    def train_epoch(self, epoch: int, past: Past = NO_PAST) -> Generator[Position, None, Metrics]:
        config, setup = self._config, self._setup
        batches = setup.dataset.train.steps(setup.train.batch_size)
        plan = EpochPlan(epoch, batches, config.workers, config.staleness)
        with self._watching():
            actors = self._actors or self._start()
            servers = actors.servers
            ray.get([s.begin_epoch.remote(plan) for s in (*servers.sparse, servers.dense)])
            yield Position(0, batches)
            buffers = {name: buffer.cpu() for name, buffer in self.model.named_buffers()}
            calls = [worker.train.remote(plan, servers, buffers) for worker in actors.workers]
            running = calls
            while running:
                ended, running = ray.wait(running, timeout=_PROGRESS_SECONDS)
                if any(report.diverged for report in ray.get(ended)):
                    self.close()
                    return {"train_loss": math.nan}
                yield Position(ray.get(servers.dense.version.remote()), batches)
            reports: list[Report] = ray.get(calls)
            self._uncollected = ray.get([shard.end_epoch.remote() for shard in servers.sparse])
        self._average_buffers([report.buffers for report in reports if report.staleness])
        return self._metrics(reports) | {"lr": learning_rate(setup, plan, batches - 1)}

    def evaluate(self, split: Split) -> Generator[Waiting, None, Metrics]:
        self._collect()
        return self._local.evaluate(split)

    def state_dict(self) -> State:
        self._collect()
        return State(self.model.state_dict(), self._optimiser_state)

    def load_state_dict(self, state: State) -> None:
        self.close()
        self._local.load_state_dict(State(state.weights))
        if state.training is not None:
            self._optimiser_state = state.training

    def artifacts(self) -> dict[str, bytes]:
        self._collect()
        return self._local.artifacts()

    def close(self) -> None:
        actors, self._actors, self._uncollected = self._actors, None, []
        if actors and ray.is_initialized():
            actors.kill()

    def _start(self) -> Actors:
        actors = self._actors = Actors(self._config, self._setup, self._optimiser_state)
        for number, table in enumerate(self._tables):
            actors.upload(number, table)
        ray.get([worker.ready.remote() for worker in actors.workers])
        return actors

    def _collect(self) -> None:
        if not (self._actors and self._uncollected):
            return
        with self._watching():
            for number, table in enumerate(self._tables):
                self._actors.download(number, table, [rows[number] for rows in self._uncollected])
            weights, self._optimiser_state = ray.get(self._actors.servers.dense.export.remote())
        for name, weight in weights.items():
            self.model.get_parameter(name).data.copy_(weight)
        self._uncollected = []

    def _average_buffers(self, copies: list[Tensors]) -> None:
        """Each worker keeps its own batch-norm statistics during an epoch."""
        for name, buffer in self.model.named_buffers():
            stacked = torch.stack([buffers[name] for buffers in copies])
            buffer.copy_(stacked.mean(0) if stacked.is_floating_point() else stacked[0])

    def _metrics(self, reports: list[Report]) -> Metrics:
        trained = click_metrics(
            np.concatenate([report.clicked for report in reports]),
            np.concatenate([report.passed for report in reports]),
        )
        staleness = np.concatenate([report.staleness for report in reports])
        return {f"train_{name}": value for name, value in trained.items()} | {
            "staleness": float(staleness.mean()),
            "staleness_max": float(staleness.max()),
            "rows": sum(map(sum, self._uncollected)),
        }

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """After any fault all actors are ended, since they may be waiting for each other."""
        try:
            yield
        except ray.exceptions.RayError as error:
            self.close()
            cause: Any = error
            while isinstance(cause, ray.exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, ray.exceptions.OutOfMemoryError):
                raise MemoryError("Ray's memory monitor killed a worker or a server") from None
            if isinstance(cause, _DEATHS) and not getattr(cause, "actor_init_failed", False):
                detail = str(cause).strip().partition("\n")[0]
                raise WorkerLost(f"A worker or a parameter server was lost: {detail}") from None
            raise
