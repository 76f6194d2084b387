"""A sweep's trials, and the making of new ones. The trials' folders are the only state."""

import time
from collections.abc import Callable, Iterator

from orchestrator.config.composer import to_yaml
from orchestrator.config.run import RunConfig
from orchestrator.config.space import Point, label
from orchestrator.errors import BadInput, UserCodeError
from orchestrator.store.folders import new_id
from orchestrator.store.runs import Outcome, RunFolder, RunRecord, TrialInfo
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.fusion import obstacle
from orchestrator.sweeps.points import PointChecker, identity
from orchestrator.sweeps.ranking import Standing, rank
from orchestrator.sweeps.samplers import random_candidates, tpe_candidates
from orchestrator.trial.summary import Trial


class Study:
    def __init__(
        self,
        folder: SweepFolder,
        config: RunConfig,
        checker: PointChecker,
        on_created: Callable[[Trial], None],
    ) -> None:
        self.folder, self.config, self.checker = folder, config, checker
        self._record, self._on_created = folder.record(), on_created
        read = Trial.read_all(folder)
        self.trials = {trial.folder: trial for trial in read}
        self._by_point: dict[int, list[Trial]] = {}
        for trial in read:
            self._by_point.setdefault(trial.info.point, []).append(trial)
        self._taken = {self._identity(group[0].info.params) for group in self._by_point.values()}
        self._grid = checker.space.points()
        self.exhausted = False

    @property
    def points(self) -> int:
        return len(self._by_point)

    def standings(self) -> list[Standing]:
        return rank(self.trials.values(), self.config.objective, self.config.sweep.confirm)

    def complete_seeds(self) -> None:
        """A crash can come between two seeds of one point."""
        for point, group in list(self._by_point.items()):
            self._add_seeds(point, group[0].info.params, self.config.sweep.seeds, confirms=False)

    def add_point(self) -> list[Trial]:
        """The trials of one more configuration. None if there are enough, or no new one."""
        wanted = self.config.sweep.trials
        if self.exhausted or (wanted is not None and self.points >= wanted):
            return []
        for params in self._candidates():
            if (key := self._identity(params)) not in self._taken:
                self._taken.add(key)
                return self._add_seeds(self.points, params, self.config.sweep.seeds, confirms=False)
        self.exhausted = True
        return []

    def add_confirmations(self) -> list[Trial]:
        settings, added = self.config.sweep, []
        for standing in self.standings()[: settings.confirm]:
            if standing.search:
                info = standing.trials[0].info
                added += self._add_seeds(info.point, info.params, settings.confirm_seeds, True)
        return added

    def _candidates(self) -> Iterator[Point]:
        settings, space = self.config.sweep, self.checker.space
        if settings.search == "grid":
            return self._grid
        if settings.search == "random":
            return random_candidates(space, settings.seed, self.points)
        trials = list(self.trials.values())
        return tpe_candidates(space, settings.seed, self.points, trials, self.config.objective)

    def _identity(self, params: Point) -> str:
        try:
            return identity(self.checker.config(params).to_tree())
        except BadInput:
            return repr(params)

    def _add_seeds(self, point: int, params: Point, count: int, confirms: bool) -> list[Trial]:
        existing = sum(trial.info.confirms == confirms for trial in self._by_point.get(point, []))
        first = self.config.sweep.seeds * confirms
        return [self._add(point, params, first + n, confirms) for n in range(existing, count)]

    def _add(self, point: int, params: Point, seed_offset: int, confirms: bool) -> Trial:
        fingerprint, start, outcome, fused = None, None, None, False
        try:
            candidate = self.checker.check(params)
            fingerprint, start = candidate.dataset.fingerprint, candidate.start
            config = candidate.config.to_tree()
            fused = self._record.fusion.width > 1 and not confirms and not obstacle(candidate)
        except (BadInput, UserCodeError) as error:
            config = self.config.to_tree()
            trace = error.traceback if isinstance(error, UserCodeError) else None
            outcome = Outcome(status="failed", time=time.time(), reason=str(error), traceback=trace)
        config["seed"] += seed_offset
        repeated = confirms or self.config.sweep.seeds > 1
        info = TrialInfo(
            sweep=self.folder.id,
            number=len(self.trials),
            point=point,
            params=params,
            confirms=confirms,
            fused=fused,
        )
        record = RunRecord(
            id=new_id(),
            name=label(params | {"seed": config["seed"]} if repeated else params) or config["name"],
            created=time.time(),
            config=config,
            # The sweep has the command and the versions, once for all of its trials.
            provenance=self._record.provenance.model_copy(update={"command": "", "versions": {}}),
            threads=self._record.threads,
            data_fingerprint=fingerprint,
            trial=info,
        )
        files = {} if outcome else {"config.yaml": to_yaml(config)}
        folder = RunFolder.create(self.folder.trials_path, record, files, start, outcome)
        self.trials[folder] = trial = Trial(folder, record, [], outcome)
        self._by_point.setdefault(point, []).append(trial)
        self._on_created(trial)
        return trial
