"""A sweep's trials, and the making of new ones. The trials' folders are the only state."""

import time
from collections.abc import Callable

from orchestrator.config.composer import to_yaml
from orchestrator.config.space import Point, label
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput, UserCodeError
from orchestrator.store.files import remove_folder
from orchestrator.store.folders import new_id
from orchestrator.store.runs import Outcome, RunFolder, RunRecord, TrialInfo
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.fusion import obstacle
from orchestrator.sweeps.points import PointChecker, identity
from orchestrator.sweeps.ranking import Standing, rank
from orchestrator.sweeps.schedulers import SCHEDULERS, Pool, Scheduler
from orchestrator.sweeps.searchers import Curve
from orchestrator.trial.summary import Trial


class Study(Pool):
    def __init__(
        self,
        folder: SweepFolder,
        config: TrialConfig,
        checker: PointChecker,
        # Told of each trial whose record was written, and whether it is new.
        on_changed: Callable[[RunFolder, bool], None],
    ) -> None:
        super().__init__(checker.space, config.sweep)
        self.folder, self.config, self.checker = folder, config, checker
        self._record, self.on_changed = folder.record(), on_changed
        self.scheduler = SCHEDULERS.named(config.sweep.scheduler, "sweep.scheduler")(self)
        self.trials: dict[RunFolder, Trial] = {}
        self.curves: dict[RunFolder, Curve] = {}
        self.trial_of: dict[Curve, Trial] = {}
        self._by_point: dict[int, list[Trial]] = {}
        # The size of each ended trial's checkpoints, and how many trials have lost theirs.
        self._bytes: dict[RunFolder, int] = {}
        self.removed = 0
        for trial in Trial.read_all(folder):
            if self.scheduler.EVOLVES and not trial.info.evolves:  # Stored by the first release.
                info = trial.info.model_copy(update={"evolves": True})
                trial.record = trial.record.model_copy(update={"trial": info})
                trial.record.write(trial.folder.path)
            self._index(trial)
        for point, group in list(self._by_point.items()):
            # This also adds the seeds that a crash came between.
            self._observe(group[0].info.params, self._create(point, group[0].info.params))

    @property
    def method(self) -> str:
        plain = type(self.scheduler) is Scheduler
        return f"{self.settings.search} search" + f" with {self.settings.scheduler}" * (not plain)

    def standings(self) -> list[Standing]:
        return rank(self.trials.values(), self.config.objective, self.config.sweep.confirm)

    def update(self, trial: Trial, unchanged: int = 0) -> None:
        """Brings a trial's curve up to date, from the first epoch after the `unchanged` ones."""
        curve, objective = self.curves[trial.folder], self.config.objective
        unchanged = min(unchanged, curve.epochs)
        curve.scores[unchanged:] = map(objective.score, trial.history[unchanged:])
        curve.best = trial.score(objective)
        if trial.outcome:
            curve.state = "broken" if trial.broken else "ended"
            files = trial.folder.checkpoints.glob("*/*")
            self._bytes[trial.folder] = sum(path.stat().st_size for path in files)

    def keep_within_disk_limit(self) -> None:
        """Removes the worst configurations' checkpoints first, and never their metrics.

        It spares the leaders, and every configuration with a trial that a resume would take up.
        """
        excess = sum(self._bytes.values()) - self.settings.max_disk_gb * 1e9
        settled = [s for s in self.standings() if s.settled] if excess > 0 else []
        for standing in reversed(settled[max(self.settings.keep_top, self.settings.confirm) :]):
            if any(trial.outcome and trial.outcome.status == "failed" for trial in standing.trials):
                continue
            for trial in standing.trials:
                if excess > 0 and self._bytes.get(trial.folder):
                    remove_folder(trial.folder.checkpoints)
                    excess -= self._bytes.pop(trial.folder)
                    self.removed += 1

    def add_confirmations(self) -> list[Curve]:
        settings, added = self.config.sweep, []
        for standing in self.standings()[: settings.confirm]:
            if standing.search:
                info = standing.trials[0].info
                added += self._add_seeds(info.point, info.params, settings.confirm_seeds, True)
        return [self.curves[trial.folder] for trial in added]

    def _create(self, point: int, params: Point) -> list[Curve]:
        self._add_seeds(point, params, self.settings.seeds, confirms=False)
        return [self.curves[t.folder] for t in self._by_point[point] if not t.info.confirms]

    def _index(self, trial: Trial) -> None:
        self.curves[trial.folder] = curve = Curve(trial.info.number)
        self.trials[trial.folder] = self.trial_of[curve] = trial
        self._by_point.setdefault(trial.info.point, []).append(trial)
        self.update(trial)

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
            fingerprint, start = candidate.fingerprint, candidate.start
            config = candidate.config.to_tree()
            fusion = self._record.fusion
            fused = fusion.width > 1 and not confirms and not obstacle(candidate, fusion.on_gpu)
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
            evolves=self.scheduler.EVOLVES,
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
        self._index(trial := Trial(folder, record, [], outcome))
        self.on_changed(folder, True)
        return trial
