"""`rm` and `gc`. Each says first what would go, and looks again under the lock before it goes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.api.request import Request
from orchestrator.api.results import SweepResult
from orchestrator.api.summaries import forget_summary
from orchestrator.api.syncing import tracking_target
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput, Locked
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import TRAINING_STATE
from orchestrator.store.files import clear, leftovers_in, remove_folder, withdraw, withdrawn_in
from orchestrator.store.locks import exclusive, is_held
from orchestrator.store.lookup import Store, Stored
from orchestrator.store.needs import Needs
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import RunFolder, RunRecord
from orchestrator.store.sweeps import SweepFolder, SweepRecord
from orchestrator.sweeps.sparing import expendable
from orchestrator.tracking.target import Target


def _members(folder: Stored) -> list[Stored]:
    return [*(folder.trials() if isinstance(folder, SweepFolder) else ()), folder]


def _is_being_written(folder: Stored) -> bool:
    """A worker can outlive its killed driver."""
    return any(is_held(member.path / "worker.lock") for member in _members(folder))


def require_removable(folders: Sequence[Stored], store: Store) -> None:
    needs, going = Needs(store), {folder.id for folder in folders}
    for folder in folders:
        if folder.owner.path != folder.path:
            raise BadInput(
                f"{folder.id} is a trial of sweep {folder.owner.id}, whose ranking needs it. "
                "Remove the whole sweep, or free the checkpoints of its worse trials with `gc`."
            )
        if folder.status() == "queued":
            raise Locked(f"{folder.id} is queued. First take it out: orchestrator stop {folder.id}")
        if folder.is_owned() or _is_being_written(folder):
            raise Locked(f"{folder.id} is running. First end it: orchestrator stop {folder.id}")
        if users := set(needs.who_needs(folder.path, folder.id, copies_count=False)) - going:
            raise BadInput(
                f"{folder.id} stays, since the config of {', '.join(sorted(users))} names a file "
                "in it. To remove them together, name them all."
            )


def remove(folder: Stored, request: Request, from_mlflow: bool) -> None:
    """MLflow comes first: after a kill the folder is whole, and `sync` brings its runs back."""
    logging = f"{folder.id} is still being logged to MLflow. Try again."
    with folder.owned(), exclusive(folder.path / "mlflow.lock", logging, 30):
        if from_mlflow and (target := _target_with(folder, request)):
            from orchestrator.tracking.removal import delete_runs

            delete_runs(_members(folder), target)
        record = RunRecord if isinstance(folder, RunFolder) else SweepRecord
        remains = withdraw(folder.path, record.FILE)
    forget_summary(folder)
    clear(remains)


def _target_with(folder: Stored, request: Request) -> Target | None:
    """A folder that was copied out of its store shares the original's MLflow run."""
    if folder.output_dir is None or not (folder.path / "mlflow.json").is_file():
        return None
    try:
        target = tracking_target(folder, request)
    except BadInput as error:
        raise BadInput(f"{error} --keep-mlflow removes only the folder.") from None
    return None if target.sqlite_file and not target.sqlite_file.exists() else target


@dataclass(frozen=True)
class Garbage:
    """Checkpoints of one run or sweep or, without a folder, what a killed `rm` left."""

    folder: Stored | None
    paths: list[AnyPath]


def find_garbage(
    store: Store, folders: Sequence[Stored], notify: Callable[[str], None]
) -> list[Garbage]:
    needs, found = Needs(store), []
    for folder in folders:
        try:
            if not folder.is_owned():
                found.append(Garbage(folder, _unneeded(folder, needs)))
        except BadInput as error:
            notify(f"{folder.id} is left as it is: {error}")
    remains = withdrawn_in(store.runs_path, RunRecord.FILE)
    remains += withdrawn_in(store.sweeps_path, SweepRecord.FILE)
    return [garbage for garbage in (*found, Garbage(None, remains)) if garbage.paths]


def collect(garbage: Garbage, store: Store) -> list[AnyPath]:
    """Returns what went, which is less if a run was resumed or tagged while the user read."""
    if garbage.folder is None:
        for path in garbage.paths:
            clear(path)
        return garbage.paths
    with suppress(Locked), garbage.folder.owned():
        still = set(_unneeded(garbage.folder, Needs(store)))
        gone = [path for path in garbage.paths if path in still]
        for path in gone:
            remove_folder(path)
        return gone
    return []


def _unneeded(folder: Stored, needs: Needs) -> list[AnyPath]:
    """Only of what has ended. A resume of anything else may have to fall back on any of them."""
    if folder.outcome() is None:
        return []
    if isinstance(folder, RunFolder):
        paths = _older_checkpoints(StoredRun.read(folder))
    else:
        paths = list(_of_worse_trials(folder))
    for run in _members(folder):
        if isinstance(run, RunFolder) and run.outcome():
            paths += leftovers_in(run.path) + leftovers_in(run.checkpoints)
    return [path for path in paths if not needs.who_needs(path, folder.id, copies_count=True)]


def _older_checkpoints(run: StoredRun) -> list[AnyPath]:
    """All but the best and the last, if the run can go on from those two."""
    folder = run.folder
    best, last = folder.best_and_last(run.history)
    older = [p for p in map(folder.epoch_path, folder.saved_epochs()) if p not in (best, last)]
    if not (older and best and last and run.outcome and run.outcome.status != "failed"):
        return []
    checkpoint, faults = folder.resume_point()
    whole = checkpoint and not faults and TRAINING_STATE in checkpoint.manifest.checksums
    return older if whole else []


def _of_worse_trials(folder: SweepFolder) -> Iterator[AnyPath]:
    leaderboard = SweepResult.read(folder).standings
    worse = expendable(leaderboard, SweepConfig.parse(folder.record().config["sweep"]))
    going = {t.folder for ranked in worse if ranked.settled for t in ranked.trials}
    for trial in (trial for ranked in leaderboard for trial in ranked.trials):
        if trial.folder not in going:
            yield from _older_checkpoints(trial)
        elif trial.folder.has_checkpoints():
            yield trial.folder.models
