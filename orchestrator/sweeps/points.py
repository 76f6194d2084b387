"""Turns points of a space into checked configs."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from orchestrator.config.composer import OPERATIONAL_KEYS
from orchestrator.config.interpolation import resolve
from orchestrator.config.space import Point, Space, label
from orchestrator.config.trial import TrialConfig, with_absolute_paths
from orchestrator.errors import BadInput, OrchestratorError, UserCodeError
from orchestrator.launch.isolation import contained
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.sweeps.repeats import FIRST, Repeat
from orchestrator.trainables import parse_config, trainable_of
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import Tree

_LISTED_FAULTS = 20


def identity(config: Tree) -> str:
    """Equal for configs that train the same."""
    unread = () if trainable_of(config).READS_ANY_KEY else ("name", "vars")
    ignored = (*OPERATIONAL_KEYS, *unread)
    decisive = {key: value for key, value in config.items() if key not in ignored}
    return json.dumps(decisive, sort_keys=True)


class PointChecker:
    """Loads each dataset and builds each network once, however many points share it."""

    def __init__(self, space: Space, locate_start: Callable[[str], AnyPath] = parse_path) -> None:
        self.space, self._locate_start = space, locate_start
        self._latest: tuple[str, TrialConfig] | None = None
        self._memo: dict[str, Any] = {}

    def config(self, params: Point, repeat: Repeat = FIRST) -> TrialConfig:
        # A new point is asked for several times in a row.
        if self._latest is None or self._latest[0] != repr((params, repeat.data)):
            tree = with_absolute_paths(
                resolve(self.space.tree(params)), self.space.template.directory
            )
            repeat.choose_data(tree)
            self._latest = repr((params, repeat.data)), parse_config(tree)
        return self._latest[1]

    def check(self, params: Point, repeat: Repeat = FIRST) -> CheckedConfig:
        config = self.config(params, repeat)
        start = Checkpoint.open(self._locate_start(config.reload)) if config.reload else None
        trainable = trainable_of(config)
        trainable.runner_class()  # Its imports are not the check's time, nor the user's doing.
        with contained(config):
            return trainable.check(config, start, self._memo)

    def check_all(self, points: Iterable[Point]) -> tuple[list[CheckedConfig], str | None, bool]:
        """The valid points, a text that names the others, and whether any is bad input.

        A point at which the user's code raises is not: it fails alone, as it would in training.
        """
        valid: list[CheckedConfig] = []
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
