"""A run goes on, or is extended."""

from collections.abc import Iterable

from orchestrator.api.results import RunResult
from orchestrator.api.sweeping import conclude_sweep
from orchestrator.api.training import Listener, Started, check_here, run_to_end, tracked, validated
from orchestrator.config.composer import to_yaml
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput, CorruptCheckpoint
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Allocation, choose_allocation
from orchestrator.masking import masked
from orchestrator.run.events import Notice
from orchestrator.run.stored import StoredRun
from orchestrator.store.files import replace_file
from orchestrator.store.folders import FolderRecord
from orchestrator.store.runs import Cause, RunFolder, steps_done
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trainables import parse_config, trainable_of
from orchestrator.trees import ABSENT, Tree, escaped, lookup, merged


def changed_config(record: FolderRecord, changes: Tree) -> TrialConfig:
    config = validated(escaped(merged(record.config, changes)))
    by_steps = lookup(record.config, "train.steps") not in (None, ABSENT)
    length, other = ("steps", "epochs") if by_steps else ("epochs", "steps")
    if other in changes.get("train", ()) or lookup(changes, "train.steps") is None:
        raise BadInput(
            f"train.{other}: this run's length is train.{length}, so change that. To count "
            f"{other}, start a new run from its weights with reload={record.id}."
        )
    check_here(config)
    return config


def resume_run(folder: RunFolder, changes: Tree, listener: Listener) -> RunResult:
    with folder.writing(lambda text: listener(Notice(text))):
        run = StoredRun.read(folder)
    config = changed_config(run.record, changes)
    _keep_length_of_grid(run, config)
    outcome = run.outcome
    goes_on = has_work_left(run, config) or (outcome is not None and outcome.status == "stopped")
    if goes_on:
        for text in check_resumable(run, config):
            listener(Notice(text))
    elif outcome and outcome.status == "diverged":
        listener(Notice(f"It would diverge again. Try reload={folder.id} with a lower optim.lr."))
    elif outcome and outcome.status == "failed":
        listener(Notice(f"Run {folder.id} is out of time. To go on, raise trial.max_minutes."))
    else:
        key = "train.steps" if config.steps else "train.epochs"
        listener(Notice(f"Run {folder.id} has finished. To extend it, raise {key}."))
    with Launcher(config) as launcher:
        allocation = Allocation(run.record.threads, 0, 1)
        if goes_on:
            allocation = choose_allocation(config, launcher.machines(), 1, run.record.threads)
            warn_of_other_threads(run.record, allocation, listener)
            folder.reopen()
            save_config(run, config.to_tree(), allocation)
        run_to_end(Started(folder, config, allocation), launcher, listener, new=False)
    if goes_on and folder.owner.path != folder.path:
        _rank_again(SweepFolder(folder.owner.path), config, listener)
    return RunResult.read(folder)


def _keep_length_of_grid(run: StoredRun, config: TrialConfig) -> None:
    """Only its winner may train longer, since that overtakes no other."""
    if (sweep := run.folder.owner).path == run.folder.path or config.sweep.search != "grid":
        return
    before = parse_config(run.record.config)
    is_longer = (before.epochs, before.steps) != (config.epochs, config.steps)
    ended = SweepFolder(sweep.path).outcome()
    if is_longer and not (ended and ended.best == run.folder.id):
        key = "train.steps" if config.steps else "train.epochs"
        raise BadInput(
            f"{key}: a grid ranks its trials at one length. Extend them all with `resume "
            f"{sweep.id} {key}=...`, or train on from this one with reload={run.folder.id}."
        )


def _rank_again(sweep: SweepFolder, config: TrialConfig, listener: Listener) -> None:
    """A trial that went on alone may now lead its sweep."""
    if outcome := sweep.outcome():
        conclude_sweep(sweep, stopped=outcome.status == "stopped")
        with tracked(sweep, config, listener, new=False) as tracker:
            tracker.finish()


def has_work_left(run: StoredRun, config: TrialConfig) -> bool:
    """Whether there is work left, apart from that of a run which was stopped on purpose."""
    unit, done, length = "epochs", len(run.history), config.epochs
    if config.steps:
        unit, done, length = "steps", steps_done(run.history) or 0, config.steps
    if length is not None and length < done:
        raise BadInput(
            f"train.{unit}: run {run.folder.id} has done {done} {unit}, so it cannot end at "
            f"{length}. The value is the total, not the number to add."
        )
    status = run.outcome.status if run.outcome else None
    if status == "failed" and _ran_out_of_time(run, config):
        return False
    longer = length is not None and length > done and not config.eval_only
    if status == "finished" and longer:
        # The user's own code may finish in fewer reports than it was allowed.
        before = parse_config(run.record.config)
        longer = (before.steps or before.epochs) != length
    return status in (None, "failed") or (status == "finished" and longer)


def _ran_out_of_time(run: StoredRun, config: TrialConfig) -> bool:
    """And would again, under the same limit."""
    limit, before = config.trial.max_minutes, lookup(run.record.config, "trial.max_minutes")
    return run.cause == Cause.TRIAL_MINUTES and limit is not None and limit <= before


def check_resumable(run: StoredRun, config: TrialConfig) -> Iterable[str]:
    """Returns what the user should know about how it goes on."""
    folder, trainable = run.folder, trainable_of(config)
    if run.record.data_fingerprint is None:
        raise BadInput(
            f"Trial {folder.id} has an invalid config: {run.outcome and run.outcome.reason}"
        )
    checkpoint, faults = folder.resume_point()
    if checkpoint is None and (run.history or faults) and trainable.SAVES_CHECKPOINTS:
        raise CorruptCheckpoint(
            f"Run {folder.id} has no whole checkpoint to go on from. "
            + (faults[0] if faults else "`gc` or sweep.max_disk_gb removed them.")
        )
    return trainable.check_resume(run, config)


def warn_of_other_threads(record: FolderRecord, allocation: Allocation, listener: Listener) -> None:
    if allocation.threads != record.threads:
        text = (
            f"{allocation.threads} thread(s) in place of {record.threads}: rounding may now differ."
        )
        listener(Notice(text))


def save_config(run: StoredRun, config: Tree, allocation: Allocation) -> None:
    run.record.model_copy(update={"config": config, "threads": allocation.threads}).write(
        run.folder.path
    )
    replace_file(run.folder.artifacts / "config.yaml", to_yaml(masked(config)).encode())
