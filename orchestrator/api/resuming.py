"""`resume`: a run or a sweep goes on from its folder, and reads none of the user's YAML."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path

from orchestrator.api.driver import Listener, Started, silent
from orchestrator.api.request import Request
from orchestrator.api.results import RunResult, SweepResult
from orchestrator.api.sweeping import sweep_grant, sweep_to_end
from orchestrator.api.training import check_here, run_to_end, validated
from orchestrator.compose.composer import escaped, resolve, to_yaml
from orchestrator.compose.overrides import Override
from orchestrator.config import RunConfig, with_absolute_paths
from orchestrator.errors import BadInput, CorruptCheckpoint, nearest
from orchestrator.owncode.tracebacks import user_errors
from orchestrator.owncode.trust import vouch_for
from orchestrator.redact import redact
from orchestrator.scheduling.launcher import Launcher
from orchestrator.scheduling.resources import Grant, choose_grant
from orchestrator.search.space import Dimension, Space, Template
from orchestrator.search.standings import Trial
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import replace_file
from orchestrator.store.folders import FolderRecord
from orchestrator.store.lookup import Stored, run_of
from orchestrator.store.runs import RunFolder, StopRequest
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeping.plan import OUT_OF_TIME, TARGET_REACHED
from orchestrator.trees import Tree, assign, merged
from orchestrator.trial.build import load_dataset, require_same_data
from orchestrator.trial.code import activate_for_resume
from orchestrator.trial.events import Notice

_MOVES = (
    "resources",
    "cluster",
    "launcher",
    "output_dir",
    "tracking.uri",
    "data.path",
    "data.test_path",
)
_EXTENSIONS = ("train.epochs", "train.patience")
_SWEEP_EXTENSIONS = tuple(
    f"sweep.{key}"
    for key in ("trials", "max_minutes", "target", "confirm", "max_concurrent", "max_disk_gb")
)


def resume(
    reference: str, request: Request, listener: Listener = silent, update_code: bool = False
) -> RunResult | SweepResult:
    store = request.store()
    found = store.find(reference)
    folder = run_of(found) if isinstance(found, Checkpoint) else found
    if folder is None:
        raise BadInput(f"{reference} is a checkpoint without its run. Use reload={reference}.")
    changes = _changes(request.overrides, folder)
    changes["output_dir"] = str(folder.output_dir or store.path)
    with folder.owned():
        _take_up_code(folder, update_code, listener)
        if isinstance(folder, RunFolder):
            return _resume_run(folder, changes, listener)
        return _resume_sweep(folder, changes, listener)


def _take_up_code(folder: Stored, update: bool, listener: Listener) -> None:
    if (code := activate_for_resume(folder, folder.record().config, update)) is None:
        return
    if code.to_tree() != folder.code():
        vouch_for(folder.owner.path, code)
        folder.keep_code(code.to_tree())
    if edited := code.edited_files():
        text = (
            f"{', '.join(map(str, edited[:5]))} changed after {folder.id} began. It goes on with "
            "its own copy; --update-code takes up the changes."
        )
        listener(Notice(text))


def _changes(overrides: list[Override], folder: Stored) -> Tree:
    allowed = (
        *_EXTENSIONS,
        *(_SWEEP_EXTENSIONS if isinstance(folder, SweepFolder) else ()),
        *_MOVES,
    )
    changes: Tree = {}
    for override in overrides:
        key = override.key
        if override.dimension or not any(f"{key}.".startswith(f"{name}.") for name in allowed):
            guess = nearest(key, allowed, cutoff=0.85)
            raise BadInput(
                f"{key}: a resume goes on with the same settings. "
                + (f"Did you mean {guess}? " if guess and guess != key else "")
                + f"It takes only {', '.join(allowed)}.\nTo train from these weights with other "
                f"settings, start a new run: orchestrator reload={folder.id} {key}=..."
            )
        assign(changes, key, override.value)
    return with_absolute_paths(resolve(changes), str(Path.cwd()))


def _changed_config(record: FolderRecord, changes: Tree) -> RunConfig:
    config = validated(escaped(merged(record.config, changes)))
    check_here(config)
    return config


def _resume_run(folder: RunFolder, changes: Tree, listener: Listener) -> RunResult:
    with folder.writing():
        run = Trial.read(folder)
    config = _changed_config(run.record, changes)
    outcome = run.outcome
    goes_on = _goes_on(run, config) or (outcome is not None and outcome.status == "stopped")
    if goes_on:
        steps = _check_resumable(run, config)
        for text in _what_extension_does(run, config, steps):
            listener(Notice(text))
    elif outcome and outcome.status == "diverged":
        listener(Notice(f"It would diverge again. Try reload={folder.id} with a lower optim.lr."))
    else:
        listener(Notice(f"Run {folder.id} has finished. To extend it, raise train.epochs."))
    with Launcher(config) as launcher:
        grant = Grant(run.record.threads, 0, 1)
        if goes_on:
            grant = choose_grant(config, launcher.machines(), 1, run.record.threads)
            _warn_of_other_threads(run.record, grant, listener)
            folder.reopen()
            _save_config(run, config.to_tree(), grant)
        run_to_end(Started(folder, config, grant), launcher, listener, new=False)
    return RunResult.read(folder)


def _goes_on(run: Trial, config: RunConfig) -> bool:
    """Whether there is work left, apart from that of a run which was stopped on purpose."""
    if config.train.epochs < len(run.history):
        raise BadInput(
            f"train.epochs: run {run.folder.id} has done {len(run.history)} epochs, so it cannot "
            f"end at {config.train.epochs}. The value is the total, not the number to add."
        )
    status = run.outcome.status if run.outcome else None
    longer = config.train.epochs > len(run.history) and not config.eval_only
    return status in (None, "failed") or (status == "finished" and longer)


def _check_resumable(run: Trial, config: RunConfig) -> int:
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
    dataset = load_dataset(config, Checkpoint.open(folder.start_path) if config.reload else None)
    require_same_data(dataset, run.record.data_fingerprint, config)
    return dataset.train.steps(config.train.batch_size)


def _what_extension_does(run: Trial, config: RunConfig, steps: int) -> Iterator[str]:
    before, after, done = (
        run.record.config["train"]["epochs"],
        config.train.epochs,
        len(run.history),
    )
    if before == after or not 0 < done < after or config.trainer:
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
        yield (
            f"From {before} to {after} epochs. The {config.schedule.name} schedule is laid over "
            f"all {after}, so the learning rate goes from {rate(done * steps - 1, before):.3g} to "
            f"{rate(done * steps, after):.3g} as epoch {done + 1} begins."
        )


def _warn_of_other_threads(record: FolderRecord, grant: Grant, listener: Listener) -> None:
    if grant.threads != record.threads:
        text = f"{grant.threads} thread(s) in place of {record.threads}: rounding may now differ."
        listener(Notice(text))


def _save_config(run: Trial, config: Tree, grant: Grant) -> None:
    run.record.model_copy(update={"config": config, "threads": grant.threads}).write(
        run.folder.path
    )
    replace_file(run.folder.artifacts / "config.yaml", to_yaml(redact(config)).encode())


def _resume_sweep(folder: SweepFolder, changes: Tree, listener: Listener) -> SweepResult:
    record = folder.record()
    config = _changed_config(record, changes)
    changes = merged(changes, {"tracking": {"uri": config.tracking.uri}})
    space = _changed_space(record.space, record.template, changes)
    going_on = _trials_that_go_on(folder, config, changes, listener)
    with Launcher(config) as launcher:
        grant = sweep_grant(config, space, launcher, record.threads)
        _warn_of_other_threads(record, grant, listener)
        folder.reopen()
        update = {"config": config.to_tree(), "template": space.template.to_tree()}
        record.model_copy(update=update | {"threads": grant.threads}).write(folder.path)
        for trial, trial_config in going_on:
            request = StopRequest.read_if_present(trial.folder.path)
            if trial.outcome or (request and request.reason in (OUT_OF_TIME, TARGET_REACHED)):
                trial.folder.reopen()
            _save_config(trial, trial_config.to_tree(), grant)
        return sweep_to_end(Started(folder, config, grant), space, launcher, listener, new=False)


def _changed_space(dimensions: list[Tree], template: Tree, changes: Tree) -> Space:
    space = [Dimension.parse(dimension) for dimension in dimensions]
    for dimension in space:
        section, _, key = dimension.key.partition(".")
        if isinstance(changes.get(section), dict) and key in changes[section]:
            raise BadInput(f"{dimension.key}: the sweep varies it, so a resume cannot set it.")
        if dimension.key == "seed" and changes.get("sweep", {}).get("confirm"):
            raise BadInput("sweep.confirm: the sweep varies the seed itself.")
    template = copy.deepcopy(template)
    for variant in template["variants"]:
        variant["tree"] = merged(variant["tree"], escaped(changes))
    return Space(space, Template.parse(template))


def _trials_that_go_on(
    folder: SweepFolder, config: RunConfig, changes: Tree, listener: Listener
) -> list[tuple[Trial, RunConfig]]:
    """Checks all of them before any is changed."""
    going_on: list[tuple[Trial, RunConfig]] = []
    points = set()
    for run in folder.trials():
        if run.outcome() is None:
            with run.writing():
                pass
        trial = Trial.read(run)
        points.add(trial.info.point)
        if trial.record.data_fingerprint is None:
            continue
        trial_config = RunConfig.parse(merged(trial.record.config, changes))
        reason = trial.outcome and trial.outcome.reason
        cut_short = (reason == OUT_OF_TIME and "max_minutes" in changes.get("sweep", {})) or (
            reason == TARGET_REACHED and "target" in changes.get("sweep", {})
        )
        if _goes_on(trial, trial_config) or cut_short:
            steps = _check_resumable(trial, trial_config)
            for text in () if going_on else _what_extension_does(trial, trial_config, steps):
                listener(Notice(text))
            going_on.append((trial, trial_config))
    if config.sweep.trials is not None and config.sweep.trials < len(points):
        raise BadInput(
            f"sweep.trials: the sweep has {len(points)} configurations already. The value is "
            "the total, not the number to add."
        )
    return going_on
