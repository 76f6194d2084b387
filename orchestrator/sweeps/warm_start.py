"""`sweep.warm_start`: learning from earlier sweeps, and taking over what they have trained."""

import math
import time
from functools import cached_property
from itertools import groupby

from orchestrator.config.objective import Objective
from orchestrator.config.space import Space
from orchestrator.errors import BadInput, CorruptCheckpoint
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.lookup import Store
from orchestrator.store.paths import parse_path
from orchestrator.store.runs import Reuse, RunFolder, RunRecord
from orchestrator.store.sweeps import (
    EarlierPoint,
    EarlierSweep,
    SweepFolder,
    SweepRecord,
    WarmStart,
)
from orchestrator.sweeps.growth import with_added_keys
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.points import identity
from orchestrator.sweeps.searchers import Curve, Observation
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree


def read_warm_start(
    references: list[str], store: Store, space: Space, objective: Objective
) -> WarmStart | None:
    folders = []
    for reference in references:
        try:
            found = store.find(reference)
        except BadInput as error:
            raise BadInput(f"sweep.warm_start: {error}") from None
        if not isinstance(found, SweepFolder):
            raise BadInput(
                f"sweep.warm_start: {reference} is not a sweep. See `orchestrator runs`."
            )
        folders.append(found)
    sweeps = [_earlier_sweep(folder, space, objective) for folder in dict.fromkeys(folders)]
    return WarmStart(sweeps=sweeps) if sweeps else None


def _earlier_sweep(folder: SweepFolder, space: Space, objective: Objective) -> EarlierSweep:
    """It is scored by this sweep's objective if it recorded that, and otherwise by its own."""
    trials = [t for t in StoredRun.read_all(folder) if t.history or t.broken]
    if not any(t.history and objective.metric in t.history[0] for t in trials):
        objective = Objective.parse(folder.record().config["objective"])
    # A failure says nothing about the values.
    unfailed = [t for t in trials if not (t.outcome and t.outcome.status == "failed")]
    telling = [trial for trial in unfailed if kept_its_values(trial.record)]
    keys, points = {dimension.key for dimension in space.dimensions}, []
    for _, group in groupby(sorted(telling, key=_point), _point):
        members = list(group)
        params = {k: v for k, v in with_added_keys(members[0], space).items() if k in keys}
        scores = [[] if t.broken else list(map(objective.score, t.history)) for t in members]
        curves = [[s if math.isfinite(s) else None for s in curve] for curve in scores]
        points.append(EarlierPoint(params=params, curves=curves))
    if not any(point.params for point in points):
        raise BadInput(
            f"sweep.warm_start: {folder.id} has no result for any of this sweep's keys "
            f"({', '.join(sorted(keys))}), so there is nothing to learn from it."
        )
    return EarlierSweep(path=str(folder.path), points=points)


def _point(trial: StoredRun) -> int:
    return trial.info.point


def observations_in(folder: SweepFolder) -> list[list[Observation]]:
    """Those of each earlier sweep, from this sweep's own copy."""

    def curve(stored: list[float | None]) -> Curve:
        scores = [-math.inf if score is None else score for score in stored]
        return Curve(0, scores, max(scores, default=-math.inf), "ended" if scores else "broken")

    sweeps = (WarmStart.read_if_present(folder.path) or WarmStart()).sweeps
    return [[Observation(p.params, list(map(curve, p.curves))) for p in s.points] for s in sweeps]


class Twins:
    """The earlier sweeps' trials that had the same config, data, code and seed as a new one."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder

    @cached_property
    def _by_identity(self) -> dict[tuple[str, str | None], StoredRun]:
        trials: list[StoredRun] = []
        for earlier in (WarmStart.read_if_present(self._folder.path) or WarmStart()).sweeps:
            other = SweepFolder(parse_path(earlier.path))
            if SweepRecord.is_in(other.path) and _code(other) == _code(self._folder):
                trials += filter(_is_reusable, StoredRun.read_all(other))
        trials.sort(key=lambda trial: len(trial.history))
        return {_twin_key(t.record): t for t in trials}

    def copied(
        self, record: RunRecord, files: dict[str, str], start: Checkpoint | None
    ) -> StoredRun | None:
        """Creates the new trial with all that its twin has trained, if it has one."""
        if not self._by_identity or record.trial is None or record.trial.evolves:
            return None
        twin = self._by_identity.get(_twin_key(record))
        if twin is None or twin.outcome is None or (epochs := _whole_epochs(twin)) is None:
            return None
        reuse = Reuse(run=twin.folder.id, epochs=len(twin.history))
        record = record.model_copy(
            update={"trial": record.trial.model_copy(update={"reused": reuse})}
        )
        with RunFolder.staged(self._folder.trials_path, record, files, None) as staged:
            if start:
                start.copy_to(staged.start_path)
            for epoch in epochs:
                Checkpoint.open(twin.folder.epoch_path(epoch)).copy_to(staged.epoch_path(epoch))
            staged.rewrite_history(twin.history)
            if steps := twin.folder.steps():
                staged.append_steps(steps)
            # One that its own sweep cut short goes on from there, if this sweep wants it to.
            if not twin.cut_short:
                twin.outcome.model_copy(update={"time": time.time()}).write(staged.path)
        return StoredRun.read(RunFolder(self._folder.trials_path / record.id))


def _code(folder: SweepFolder) -> object:
    modules: Tree = (folder.code() or {}).get("modules", {})
    own = {name: sources["files"] for name, sources in modules.items()}
    return own, folder.record().provenance.versions


def _is_reusable(trial: StoredRun) -> bool:
    config, outcome = trial.record.config, trial.outcome
    ended = outcome is not None and outcome.status != "failed"
    return ended and not trial.info.evolves and trainable_of(config).IS_REUSABLE


def _whole_epochs(trial: StoredRun) -> list[int] | None:
    """Those with a checkpoint. None if one that it needs was removed or damaged."""
    saved = trial.folder.saved_epochs()
    if trial.history and not {trial.best_epoch, len(trial.history)} <= set(saved):
        return None
    try:
        for epoch in saved:
            Checkpoint.open(trial.folder.epoch_path(epoch)).verify()
    except CorruptCheckpoint:
        return None
    return saved


def _twin_key(record: RunRecord) -> tuple[str, str | None]:
    """The fingerprint shows how the text was decoded, so the encoding's name does not count."""
    config = record.config
    if record.data_fingerprint:
        config = config | {"data": config["data"] | {"encoding": None, "allow_overlap": None}}
    return identity(config), record.data_fingerprint
