"""A trial's servers and workers: starting them, moving tables to and from them, ending them."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.clicks.layers import tables_of
from orchestrator.clicks.paramserver.dense_server import DenseServer, trainable
from orchestrator.clicks.paramserver.link import Servers
from orchestrator.clicks.paramserver.settings import Settings
from orchestrator.clicks.paramserver.sparse_server import SparseServer, by_shard
from orchestrator.clicks.paramserver.worker import Worker
from orchestrator.clicks.sparse_table import SparseTable
from orchestrator.errors import BadInput
from orchestrator.training.engine import Setup, Tensors

# Tables travel in pieces of this many values, so that no server needs room for a second copy.
_PIECE_VALUES = 1 << 21


class Actors:
    def __init__(self, config: Settings, setup: Setup, optimiser_state: Tensors) -> None:
        """The actors start from `setup.model`, except that their tables are empty."""
        tables = [module.table for module in tables_of(setup.model)]
        empty = {id(table): SparseTable(table.spec) for table in tables}
        model = copy.deepcopy(setup.model, empty).cpu()
        specs = [table.spec for table in tables]
        weights = {name: weight.detach() for name, weight in trainable(model).items()}
        places = iter(actor_options(config.actors()))

        def start(kind: type, *arguments: Any, **options: Any) -> Any:
            return ray.remote(**next(places), **options)(kind).remote(*arguments)

        # Calls that wait for their turn must not keep out the ones that they wait for.
        calls = config.workers * (config.max_sparse_pushes + config.max_dense_pushes + 4) + 4
        setup = replace(setup, model=model)
        self.workers = [start(Worker, setup, config, rank) for rank in range(config.workers)]
        self.servers = Servers(
            [start(SparseServer, specs, max_concurrency=calls) for _ in range(config.servers)],
            start(DenseServer, weights, setup.optim, optimiser_state, max_concurrency=calls),
        )

    def upload(self, number: int, table: SparseTable) -> None:
        shards = self.servers.sparse
        for piece in _pieces(len(table), table):
            ids, records = table.export(np.arange(piece.start, piece.stop))
            parts = zip(shards, by_shard(ids, len(shards)), strict=True)
            ray.get([shard.extend.remote(number, ids[at], records[at]) for shard, at in parts])

    def download(self, number: int, table: SparseTable, rows_by_shard: list[int]) -> None:
        table.clear()
        for shard, rows in zip(self.servers.sparse, rows_by_shard, strict=True):
            for piece in _pieces(rows, table):
                table.extend(*ray.get(shard.export.remote(number, piece)))

    def kill(self) -> None:
        for actor in (*self.workers, *self.servers.sparse, self.servers.dense):
            ray.kill(actor)


def actor_options(needs: list[float]) -> list[dict[str, Any]]:
    """Puts each actor in what was reserved for the trial. Ray would wait for ever for more."""
    refusal = BadInput(
        f"engine: its processes need {sum(needs):g} CPU(s), which were not reserved for this run. "
        "Lower engine.workers, or give all trials of a sweep the same engine."
    )
    # Asking Ray anything would start one with its defaults, which reach outside this machine.
    if not ray.is_initialized():
        raise refusal
    group = ray.util.get_current_placement_group()
    if group is None:
        if sum(needs) > ray.cluster_resources().get("CPU", 0) + 1e-9:
            raise refusal
        return [{"num_cpus": cpus} for cpus in needs]
    free = [bundle.get("CPU", 0) for bundle in group.bundle_specs]
    free[0] -= ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    options = []
    for number, cpus in enumerate(needs):
        fitting = [bundle for bundle, room in enumerate(free) if room + 1e-9 >= cpus]
        if not fitting:
            raise refusal
        # Servers that take no CPU are spread over the workers' machines.
        bundle = fitting[0 if cpus else number % len(fitting)]
        free[bundle] -= cpus
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        options.append({"num_cpus": cpus, "scheduling_strategy": strategy})
    return options


def _pieces(rows: int, table: SparseTable) -> list[range]:
    size = max(_PIECE_VALUES // table.spec.width, 1)
    return [range(start, min(start + size, rows + 1)) for start in range(1, rows + 1, size)]
