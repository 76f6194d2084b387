"""A sweep's trials, and the making of new ones. The trials' folders are the only state."""

import time
from collections.abc import Callable
from functools import cached_property

from orchestrator.config.composer import to_yaml
from orchestrator.config.objective import PARAMETERS
from orchestrator.config.space import Point, label
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput, OutOfTime, UserCodeError
from orchestrator.run.stored import StoredRun
from orchestrator.store.files import files_below, remove_folder
from orchestrator.store.folders import new_id
from orchestrator.store.lookup import Store
from orchestrator.store.needs import Needs
from orchestrator.store.runs import Cause, Outcome, RunFolder, RunRecord, StopRequest, TrialInfo
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.analysis.ranking import RankedConfig, rank
from orchestrator.sweeps.clock import training_seconds
from orchestrator.sweeps.fusion import obstacle
from orchestrator.sweeps.growth import with_added_keys
from orchestrator.sweeps.points import PointChecker, identity
from orchestrator.sweeps.repeats import Repeat
from orchestrator.sweeps.rounding import shortened
from orchestrator.sweeps.schedulers import SCHEDULERS, Scheduler, StudyState
from orchestrator.sweeps.searchers import Curve, Result
from orchestrator.sweeps.sparing import Expendable
from orchestrator.sweeps.warm_start import Twins, observations_in
from orchestrator.trainables import parse_config, trainable_of

NOT_PROMOTED = StopRequest(reason="pruned: it was not promoted", cause=Cause.NOT_PROMOTED)


class Study(StudyState):
    def __init__(
        self,
        folder: SweepFolder,
        config: TrialConfig,
        checker: PointChecker,
        # Told of each trial whose record was written, and whether it is new.
        on_changed: Callable[[RunFolder, bool], None],
    ) -> None:
        super().__init__(checker.space, config.sweep, config.epochs)
        self.folder, self.config, self.checker = folder, config, checker
        self._record, self.on_changed = folder.record(), on_changed
        self.search.objectives = len(config.objective.each)
        self.search.earlier = observations_in(folder)
        self._trainable, self._twins = trainable_of(config), Twins(folder)
        self._reused: list[StoredRun] = []
        self._length_was_seen, self._next_number, self._next_point = False, 0, 0
        # The epochs of all trials, apart from those that an earlier sweep trained.
        self.trained = 0
        self.scheduler = SCHEDULERS.named(config.sweep.scheduler, "sweep.scheduler")(self)
        self.trials: dict[RunFolder, StoredRun] = {}
        self.curves: dict[RunFolder, Curve] = {}
        self.trial_of: dict[Curve, StoredRun] = {}
        self._by_point: dict[int, list[StoredRun]] = {}
        # The size of each ended or paused trial's checkpoints, and how many have lost theirs.
        self._bytes: dict[RunFolder, int] = {}
        self._all_bytes = self.removed = 0
        self._expendable = Expendable(self._by_point, config.objective, config.sweep)
        for trial in StoredRun.read_all(folder):
            # A resume may have added keys.
            if (params := with_added_keys(trial, checker.space)) != trial.info.params:
                info = trial.info.model_copy(update={"params": params})
                trial.record = trial.record.model_copy(update={"trial": info})
                trial.record.write(trial.folder.path)
            self._index(trial)
        for point, group in list(self._by_point.items()):
            # This also adds the repeats that a crash came between.
            self._observe(group[0].info.params, self._search_trials(point, group[0].info.params))

    @property
    def method(self) -> str:
        search = self.settings.search
        name = search["_target_"] if isinstance(search, dict) else search
        plain = type(self.scheduler) is Scheduler
        return f"{name} search" if plain else f"{name} search with {self.settings.scheduler}"

    def leaderboard(self) -> list[RankedConfig]:
        return rank(self.trials.values(), self.config.objective, self.config.sweep.confirm)

    def update(self, trial: StoredRun, unchanged: int = 0) -> None:
        """Brings a trial's curve up to date, from the first epoch after the `unchanged` ones."""
        curve, objective = self.curves[trial.folder], self.config.objective
        unchanged = min(unchanged, curve.epochs)
        constants, lines = trial.constants, trial.history[unchanged:]
        self.trained += unchanged + len(lines) - curve.epochs
        if unchanged < curve.epochs:
            curve.seconds = training_seconds(trial.history[:unchanged])
        curve.seconds += training_seconds(lines)
        scores = [objective.score(constants | line) for line in lines]
        curve.record(scores, trial.score(objective), after=unchanged)
        self._expendable.changed.add(trial.info.point)
        if trial.history:
            curve.starts_untrained = self._trainable.starts_untrained(trial.history[0])
        if objective.require or objective.others or objective.at == "last":
            for epoch, line in enumerate(lines, unchanged + 1):
                metrics = constants | trial.history[line["best_epoch"] - 1]
                if trial.outcome:  # Some may be reported only at its end.
                    metrics = trial.outcome.metrics | metrics
                score, *others = (part.score(metrics) for part in objective.each)
                curve.results[epoch] = Result(not objective.unmet(metrics), score, tuple(others))
        if trial.outcome is None:
            return
        curve.state = "broken" if trial.broken else "ended"
        if curve.epochs and not (trial.broken or trial.cut_short):
            curve.length = curve.epochs
        if curve.epochs and trial.outcome.status == "finished":
            self.length = max(curve.epochs, self.length or 0 if self._length_was_seen else 0)
            self._length_was_seen = True
        self._weigh(trial)

    def pause(self, trial: StoredRun) -> None:
        self.curves[trial.folder].state = "waiting"
        self._expendable.changed.add(trial.info.point)
        self._weigh(trial)
        self.keep_within_disk_limit()

    def stop(self, curve: Curve, request: StopRequest, now: bool = False) -> None:
        """A worker ends the trial before its next epoch. With `now`, a paused one ends untested."""
        trial = self.trial_of[curve]
        if earlier := StopRequest.read_if_present(trial.folder.path):
            request = earlier
        else:
            request.write(trial.folder.path)
        if now:
            with trial.folder.writing(is_brief=True):
                if trial.folder.outcome() is None:
                    Outcome.stopped_by(request).after(trial.history).write(trial.folder.path)
            trial.outcome = trial.folder.outcome()
            self.update(trial, unchanged=curve.epochs)
            self.on_changed(trial.folder, False)

    def take_reused(self) -> list[StoredRun]:
        """The trials that have come with epochs of an earlier sweep since the last call."""
        reused, self._reused = self._reused, []
        return reused

    def _weigh(self, trial: StoredRun) -> None:
        size = sum(path.stat().st_size for path in files_below(trial.folder.models).values())
        self._all_bytes += size - self._bytes.get(trial.folder, 0)
        self._bytes[trial.folder] = size

    def _is_settled(self, trial: StoredRun) -> bool:
        curve = self.curves[trial.folder]
        is_paused = self.scheduler.PAUSES and curve.state == "waiting" and curve.epochs
        return bool(trial.outcome or is_paused)

    @cached_property
    def _needs(self) -> Needs:
        return Needs(Store.at(self.config.output_dir))

    def keep_within_disk_limit(self) -> None:
        """Removes the worst configurations' checkpoints first, and never their metrics."""
        if self._all_bytes <= (limit := self.settings.max_disk_gb * 1e9):
            return
        for trials in self._expendable.worst_first(self._is_settled):
            (needs := self._needs).refresh()
            for trial in sorted(trials, key=lambda trial: -trial.score(self.config.objective)):
                if needs.who_needs(trial.folder.models, self.folder.id, copies_count=True):
                    continue
                if trial.outcome is None:
                    self.stop(self.curves[trial.folder], NOT_PROMOTED, now=True)
                if self._all_bytes > limit and self._bytes.get(trial.folder):
                    remove_folder(trial.folder.models)
                    self._all_bytes -= self._bytes.pop(trial.folder)
                    self.removed += 1
            if self._all_bytes <= limit:
                return

    def add_confirmations(self) -> list[Curve]:
        settings, added = self.config.sweep, []
        for ranked in self.leaderboard()[: settings.confirm]:
            if ranked.can_win:
                info = ranked.trials[0].info
                added += self._add_repeats(info.point, info.params, confirms=True)
        return [self.curves[trial.folder] for trial in added]

    def _proposal(self) -> Point | None:
        point = super()._proposal()
        return point and shortened(point, self.search.space, self.settings, self._is_new)

    def _create(self, params: Point) -> list[Curve]:
        return self._search_trials(self._next_point, params)

    def _search_trials(self, point: int, params: Point) -> list[Curve]:
        self._add_repeats(point, params, confirms=False)
        return [self.curves[t.folder] for t in self._by_point[point] if not t.info.confirms]

    def _index(self, trial: StoredRun) -> None:
        self.curves[trial.folder] = curve = Curve(trial.info.number)
        if trial.record.data_fingerprint and trial.outcome is None:
            swept = any(d.key.startswith("train.") for d in self.search.space.dimensions)
            curve.length = (parse_config(trial.record.config) if swept else self.config).epochs
        curve.reused = trial.info.reused.epochs if trial.info.reused else 0
        self._next_number = max(self._next_number, curve.number + 1)
        self._next_point = max(self._next_point, trial.info.point + 1)
        self.trained -= curve.reused
        self.trials[trial.folder] = self.trial_of[curve] = trial
        self._by_point.setdefault(trial.info.point, []).append(trial)
        self.update(trial)

    def _identity(self, params: Point) -> str:
        try:
            return identity(self.checker.config(params).to_tree())
        except BadInput:
            return repr(params)

    def _is_hopeless(self, params: Point) -> bool:
        on_size = [r for r in self.config.objective.requirements if r.metric == PARAMETERS]
        try:
            size = self.checker.check(params).parameters if on_size else None
        except (BadInput, UserCodeError):
            return False
        return size is not None and not all(r.is_met_by({PARAMETERS: size}) for r in on_size)

    def _add_repeats(self, point: int, params: Point, confirms: bool) -> list[StoredRun]:
        """Those that the configuration lacks."""
        wanted = Repeat.all(self.settings, confirms)
        existing = [t for t in self._by_point.get(point, []) if t.info.confirms == confirms]
        if existing and len(existing) < len(wanted):
            valid = existing[0].record.data_fingerprint
            seed = (self.checker.config(params) if valid else self.config).seed
            present = {Repeat.of(trial, seed) for trial in existing}
            wanted = [repeat for repeat in wanted if repeat not in present]
        elif existing:
            return []
        return [self._add(point, params, repeat, confirms) for repeat in wanted]

    def _add(self, point: int, params: Point, repeat: Repeat, confirms: bool) -> StoredRun:
        fingerprint, start, outcome, fused, parameters = None, None, None, False, None
        try:
            candidate = self.checker.check(params, repeat)
            parameters = candidate.parameters
            fingerprint, start = candidate.fingerprint, candidate.start
            config = candidate.config.to_tree()
            fusion = self._record.fusion
            fused = fusion.width > 1 and not confirms and not obstacle(candidate)
        except (BadInput, UserCodeError) as error:
            config = self.config.to_tree()
            trace = error.traceback if isinstance(error, UserCodeError) else None
            cause = Cause.TRIAL_MINUTES if isinstance(error, OutOfTime) else None
            outcome = Outcome(
                status="failed", time=time.time(), reason=str(error), cause=cause, traceback=trace
            )
        config["seed"] += repeat.seed_offset
        named = params | ({"seed": config["seed"]} if confirms or self.settings.seeds > 1 else {})
        info = TrialInfo(
            sweep=self.folder.id,
            number=self._next_number,
            point=point,
            params=params,
            confirms=confirms,
            fused=fused,
            evolves=self.scheduler.EVOLVES,
            **repeat.marks,
        )
        record = RunRecord(
            id=new_id(),
            name=label(named | repeat.marks) or config["name"],
            created=time.time(),
            config=config,
            # The sweep has the command and the versions, once for all of its trials.
            provenance=self._record.provenance.model_copy(update={"command": "", "versions": {}}),
            threads=self._record.threads,
            data_fingerprint=fingerprint,
            parameters=parameters,
            trial=info,
        )
        files = {} if outcome else {"config.yaml": to_yaml(config)}
        if trial := self._twins.copied(record, files, start):
            self._reused.append(trial)
        else:
            folder = RunFolder.create(self.folder.trials_path, record, files, start, outcome)
            trial = StoredRun(folder, record, [], outcome)
        self._index(trial)
        self.on_changed(trial.folder, True)
        return trial
