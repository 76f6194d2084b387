"""Turns points of a space into checked configs."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.compose.composer import OPERATIONAL_KEYS, resolve
from orchestrator.config import RunConfig, with_absolute_paths
from orchestrator.data.dataset import Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.network import Network
from orchestrator.search.space import Point, Space, label
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trees import Tree
from orchestrator.trial.build import check_run, load_dataset

_LISTED_FAULTS = 20
_REMEMBERED = 64


@dataclass(frozen=True)
class Candidate:
    params: Point
    config: RunConfig
    dataset: Dataset
    network: Network
    start: Checkpoint | None


def identity(config: Tree) -> str:
    """Equal for configs that train the same."""
    decisive = {k: v for k, v in config.items() if k not in (*OPERATIONAL_KEYS, "name", "vars")}
    return json.dumps(decisive, sort_keys=True)


class PointChecker:
    """Loads each dataset and builds each network once, however many points share it."""

    def __init__(self, space: Space, locate_start: Callable[[str], Path] = Path) -> None:
        self.space, self._locate_start = space, locate_start
        self._datasets: dict[str, Dataset] = {}
        self._networks: dict[str, Network] = {}

    def config(self, params: Point) -> RunConfig:
        tree = resolve(self.space.tree(params))
        return RunConfig.parse(with_absolute_paths(tree, self.space.template.directory))

    def check(self, params: Point) -> Candidate:
        config = self.config(params)
        start = Checkpoint.open(self._locate_start(config.reload)) if config.reload else None
        data_key = repr((config.data, config.reload, config.eval_only))
        network_key = repr((data_key, config.model, config.task, config.train.batch_size == 1))
        for cache in (self._datasets, self._networks):
            if len(cache) > _REMEMBERED:
                cache.clear()
        if data_key not in self._datasets:
            self._datasets[data_key] = load_dataset(config, start)
        dataset = self._datasets[data_key]
        if network_key not in self._networks:
            self._networks[network_key] = network = check_run(config, dataset, start)
            network.module.to("meta")  # only its structure is needed from here on
        return Candidate(params, config, dataset, self._networks[network_key], start)

    def check_all(self, points: Iterable[Point]) -> tuple[list[Candidate], str | None]:
        """The valid points, and a text that names the others."""
        valid: list[Candidate] = []
        faults: dict[str, str] = {}
        for params in {repr(point): point for point in points}.values():
            try:
                valid.append(self.check(params))
            except BadInput as error:
                faults[label(params)] = str(error)
        if not valid and len(set(faults.values())) == 1:
            raise BadInput(next(iter(faults.values())))
        if not faults:
            return valid, None
        lines = [f"  {point}: {fault}" for point, fault in faults.items()][:_LISTED_FAULTS]
        total = len(valid) + len(faults)
        return valid, "\n".join([f"{len(faults)} of {total} checked points are invalid:", *lines])
