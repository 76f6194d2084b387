"""Turns points of a space into checked configs."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrator.config.composer import OPERATIONAL_KEYS, resolve
from orchestrator.config.run import RunConfig
from orchestrator.config.space import Point, Space, label
from orchestrator.config.trial import with_absolute_paths
from orchestrator.data.dataset import Dataset
from orchestrator.errors import BadInput, OrchestratorError, UserCodeError
from orchestrator.nets.network import Network
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.trees import Tree
from orchestrator.trial.build import check_run, check_settings, load_dataset
from orchestrator.trial.reloading import describe_reload

_LISTED_FAULTS = 20
_REMEMBERED = 64


@dataclass(frozen=True)
class Candidate:
    params: Point
    config: RunConfig
    dataset: Dataset
    network: Network
    start: Checkpoint | None
    # Lists the weights, if it takes only some of those of `start`.
    partial_reload: str | None = None


def identity(config: Tree) -> str:
    """Equal for configs that train the same."""
    decisive = {k: v for k, v in config.items() if k not in (*OPERATIONAL_KEYS, "name", "vars")}
    return json.dumps(decisive, sort_keys=True)


class PointChecker:
    """Loads each dataset and builds each network once, however many points share it."""

    def __init__(self, space: Space, locate_start: Callable[[str], AnyPath] = parse_path) -> None:
        self.space, self._locate_start = space, locate_start
        self._latest: tuple[str, RunConfig] | None = None
        self._datasets: dict[str, Dataset] = {}
        self._networks: dict[str, tuple[Network, str | None]] = {}

    def config(self, params: Point) -> RunConfig:
        # A new point is asked for several times in a row.
        if self._latest is None or self._latest[0] != repr(params):
            tree = with_absolute_paths(
                resolve(self.space.tree(params)), self.space.template.directory
            )
            self._latest = repr(params), RunConfig.parse(tree)
        return self._latest[1]

    def check(self, params: Point) -> Candidate:
        config = self.config(params)
        start = Checkpoint.open(self._locate_start(config.reload)) if config.reload else None
        data_key = repr((config.data, config.reload, config.eval_only))
        shaping = (
            config.model,
            config.task,
            config.engine,
            config.train.batch_size,
            config.train.reinit,
        )
        network_key = repr((data_key, shaping, config.trainer and config.trainer.target))
        for cache in (self._datasets, self._networks):
            if len(cache) > _REMEMBERED:
                cache.clear()
        if data_key not in self._datasets:
            self._datasets[data_key] = load_dataset(config, start)
        dataset = self._datasets[data_key]
        if network_key not in self._networks:
            network = check_run(config, dataset, start)
            self._networks[network_key] = network, describe_reload(network.module, start, config)
            network.module.to("meta")  # only its structure is needed from here on
        network, partial_reload = self._networks[network_key]
        check_settings(config, network, dataset)
        return Candidate(params, config, dataset, network, start, partial_reload)

    def check_all(self, points: Iterable[Point]) -> tuple[list[Candidate], str | None, bool]:
        """The valid points, a text that names the others, and whether any is bad input.

        A point at which the user's code raises is not: it fails alone, as it would in training.
        """
        valid: list[Candidate] = []
        faults: dict[str, OrchestratorError] = {}
        for params in {repr(point): point for point in points}.values():
            try:
                valid.append(self.check(params))
            except (BadInput, UserCodeError) as error:
                faults[label(params)] = error.with_traceback(None)
        invalid = any(isinstance(fault, BadInput) for fault in faults.values())
        if not valid and (not invalid or len(set(map(str, faults.values()))) == 1):
            raise next(iter(faults.values()))
        if not faults:
            return valid, None, False
        lines = [f"  {point}: {fault}" for point, fault in faults.items()][:_LISTED_FAULTS]
        heading = f"{len(faults)} of {len(valid) + len(faults)} checked points are invalid:"
        return valid, "\n".join([heading, *lines]), invalid
