"""A run goes on, or is extended."""

import math
from collections.abc import Iterator

from orchestrator.api.driver import Listener, Started, tracked
from orchestrator.api.results import RunResult
from orchestrator.api.sweeping import conclude_sweep
from orchestrator.api.training import check_here, run_to_end, validated
from orchestrator.config.composer import escaped, to_yaml
from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import Dataset
from orchestrator.errors import BadInput, CorruptCheckpoint
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.resources import Grant, choose_grant
from orchestrator.redact import redact
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import replace_file
from orchestrator.store.folders import FolderRecord
from orchestrator.store.midway import progress_of
from orchestrator.store.paths import parse_path
from orchestrator.store.runs import RunFolder
from orchestrator.store.sweeps import SweepFolder
from orchestrator.tracking.target import Target
from orchestrator.trees import Tree, merged
from orchestrator.trial.build import load_dataset, require_same_data
from orchestrator.trial.events import Notice
from orchestrator.trial.summary import Trial
from orchestrator.usercode.tracebacks import user_errors


def changed_config(record: FolderRecord, changes: Tree) -> RunConfig:
    config = validated(escaped(merged(record.config, changes)))
    check_here(config)
    return config


def resume_run(folder: RunFolder, changes: Tree, listener: Listener) -> RunResult:
    with folder.writing(lambda text: listener(Notice(text))):
        run = Trial.read(folder)
    config = changed_config(run.record, changes)
    outcome = run.outcome
    goes_on = has_work_left(run, config) or (outcome is not None and outcome.status == "stopped")
    if goes_on:
        steps = check_resumable(run, config)
        for text in what_extension_does(run, config, steps):
            listener(Notice(text))
    elif outcome and outcome.status == "diverged":
        listener(Notice(f"It would diverge again. Try reload={folder.id} with a lower optim.lr."))
    else:
        listener(Notice(f"Run {folder.id} has finished. To extend it, raise train.epochs."))
    with Launcher(config) as launcher:
        grant = Grant(run.record.threads, 0, 1)
        if goes_on:
            grant = choose_grant(config, launcher.machines(), 1, run.record.threads)
            warn_of_other_threads(run.record, grant, listener)
            folder.reopen()
            save_config(run, config.to_tree(), grant)
        run_to_end(Started(folder, config, grant), launcher, listener, new=False)
    if goes_on and folder.owner.path != folder.path:
        _rank_again(SweepFolder(folder.owner.path), config, listener)
    return RunResult.read(folder)


def _rank_again(sweep: SweepFolder, config: RunConfig, listener: Listener) -> None:
    """A trial that went on alone may now lead its sweep."""
    if outcome := sweep.outcome():
        conclude_sweep(sweep, stopped=outcome.status == "stopped")
        target = Target(parse_path(config.output_dir), config.tracking.uri)
        with tracked(sweep, target, listener, new=False) as tracker:
            tracker.finish()


def has_work_left(run: Trial, config: RunConfig) -> bool:
    """Whether there is work left, apart from that of a run which was stopped on purpose."""
    if config.train.epochs < len(run.history):
        raise BadInput(
            f"train.epochs: run {run.folder.id} has done {len(run.history)} epochs, so it cannot "
            f"end at {config.train.epochs}. The value is the total, not the number to add."
        )
    status = run.outcome.status if run.outcome else None
    longer = config.train.epochs > len(run.history) and not config.eval_only
    return status in (None, "failed") or (status == "finished" and longer)


def check_resumable(run: Trial, config: RunConfig) -> int:
    """Returns the steps in an epoch."""
    folder = run.folder
    if run.record.data_fingerprint is None:
        raise BadInput(
            f"Trial {folder.id} has an invalid config: {run.outcome and run.outcome.reason}"
        )
    checkpoint, faults = folder.resume_point()
    if checkpoint is None and (run.history or faults):
        raise CorruptCheckpoint(
            f"Run {folder.id} has no whole checkpoint to go on from. "
            + (faults[0] if faults else "They were removed (see sweep.max_disk_gb).")
        )
    return checked_dataset(run, config).train.steps(config.train.batch_size)


def checked_dataset(run: Trial, config: RunConfig) -> Dataset:
    start = Checkpoint.open(run.folder.start_path) if config.reload else None
    dataset = load_dataset(config, start)
    require_same_data(dataset, run.record.data_fingerprint, config)
    return dataset


def what_extension_does(run: Trial, config: RunConfig, steps: int) -> Iterator[str]:
    before, after, done = (
        run.record.config["train"]["epochs"],
        config.train.epochs,
        len(run.history),
    )
    saved, inside = progress_of(run.folder)
    inside *= saved == done
    if before == after or done >= after or not (done or inside) or config.trainer:
        return
    steps = math.ceil(steps / config.train.accumulate)

    def rate(step: int, epochs: int) -> float:
        return config.schedule.rates(config.optim.lr, steps, epochs)(step)

    last = min(before, after) * steps - 1
    with user_errors(f"schedule: laying it over {after} epochs"):
        rate(after * steps - 1, after)
    if rate(last, before) == rate(last, after):
        yield f"From {before} to {after} epochs. The rate's schedule does not depend on the length."
    else:
        step, epoch = done * steps + inside, f"epoch {done + 1}"
        yield (
            f"From {before} to {after} epochs. The {config.schedule.name} schedule is laid over "
            f"all {after}, so the learning rate goes from {rate(step - 1, before):.3g} to "
            f"{rate(step, after):.3g} as {epoch} {'goes on' if inside else 'begins'}."
        )


def warn_of_other_threads(record: FolderRecord, grant: Grant, listener: Listener) -> None:
    if grant.threads != record.threads:
        text = f"{grant.threads} thread(s) in place of {record.threads}: rounding may now differ."
        listener(Notice(text))


def save_config(run: Trial, config: Tree, grant: Grant) -> None:
    run.record.model_copy(update={"config": config, "threads": grant.threads}).write(
        run.folder.path
    )
    replace_file(run.folder.artifacts / "config.yaml", to_yaml(redact(config)).encode())
