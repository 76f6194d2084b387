"""A sweep goes on, or is extended."""

from contextlib import suppress
from functools import partial

from orchestrator.api.results import SweepResult
from orchestrator.api.run_resuming import (
    changed_config,
    check_resumable,
    has_work_left,
    save_config,
    warn_of_other_threads,
)
from orchestrator.api.sweeping import space_yaml, sweep_to_end
from orchestrator.api.training import Listener, Started
from orchestrator.config.overrides import Override
from orchestrator.config.space import Space
from orchestrator.config.sweep import SPENDING_KEYS
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput, CorruptCheckpoint, UserCodeError
from orchestrator.launch.launcher import Launcher
from orchestrator.run.events import Notice
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import is_whole, replace_file
from orchestrator.store.runs import Cause, StopRequest
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.analysis.leaderboard import was_pruned
from orchestrator.sweeps.analysis.ranking import budget_to_confirm
from orchestrator.sweeps.design import changed_space
from orchestrator.sweeps.packing import sweep_allocation
from orchestrator.sweeps.points import PointChecker
from orchestrator.trainables import parse_config, trainable_of
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import ABSENT, Tree, lookup, merged

_LIMITS = {
    Cause.SWEEP_MINUTES: "sweep.max_minutes",
    Cause.SWEEP_EPOCHS: "sweep.budget_epochs",
    Cause.SWEEP_TARGET: "sweep.target",
}
# For each cause of a stop, the keys whose change in a resume takes the trial up again.
_LIFTED_BY = {
    **{cause: [key] for cause, key in _LIMITS.items()},
    Cause.NOT_PROMOTED: [*_LIMITS.values(), "sweep.trials"],
    Cause.PATIENCE: ["train.patience"],
    Cause.PAST_EPOCHS: ["train.patience"],
}


def resume_sweep(
    folder: SweepFolder, changes: Tree, swept: list[Override], listener: Listener
) -> SweepResult:
    record = folder.record()
    changes = merged(record.pending_changes, changes)
    config = changed_config(record, changes)
    changes = merged(changes, {"tracking": {"uri": config.tracking.uri}})
    space = changed_space(folder, config, changes, swept)
    going_on = _trials_that_go_on(folder, config, changes, bool(swept), listener)
    with Launcher(config) as launcher:
        jobs = space.count(config.sweep.trials) * config.sweep.repeats
        candidates = partial(_candidates, folder, space)
        allocation = sweep_allocation(config, candidates, jobs, launcher, listener, record.threads)
        warn_of_other_threads(record, allocation, listener)
        folder.reopen()
        update: Tree = {"config": config.to_tree(), "template": space.template.to_tree()}
        update["space"] = [dimension.to_tree() for dimension in space.dimensions]
        record = record.model_copy(update=update | {"threads": allocation.threads})
        record.model_copy(update={"pending_changes": changes}).write(folder.path)
        if swept:
            replace_file(folder.artifacts / "space.yaml", space_yaml(space).encode())
        for trial, trial_config in going_on:
            request = StopRequest.read_if_present(trial.folder.path)
            if (reload := trial_config.reload) and not is_whole(trial.folder.start_path):
                Checkpoint.open(folder.start_path(reload)).copy_to(trial.folder.start_path)
            if trial.outcome or (request and request.cause in (*_LIFTED_BY, Cause.SWEEP_STOPPED)):
                trial.folder.reopen()
            save_config(trial, trial_config.to_tree(), allocation)
        record.model_copy(update={"pending_changes": {}}).write(folder.path)
        before = len(folder.trials())
        result = sweep_to_end(
            Started(folder, config, allocation), space, launcher, listener, new=False
        )
    limits = [f"sweep.{k}={v:g}" for k in SPENDING_KEYS if (v := getattr(config.sweep, k))]
    if swept and limits and len(result.trials) == before:
        text = f"The space has changed, but no new trial fits {', '.join(limits)}. Raise the total."
        listener(Notice(text))
    return result


def _candidates(folder: SweepFolder, space: Space) -> list[CheckedConfig]:
    points = [trial.info.params for trial in StoredRun.read_all(folder)]
    # Those that it has yet to try count too. A queued sweep has no others.
    with suppress(BadInput, UserCodeError):  # Each such trial says so itself.
        return PointChecker(space, folder.start_path).check_all([*points, *space.probes()])[0]
    return []


def _trials_that_go_on(
    folder: SweepFolder, config: TrialConfig, changes: Tree, grows: bool, listener: Listener
) -> list[tuple[StoredRun, TrialConfig]]:
    """Checks all of them before any is changed."""
    trials = StoredRun.read_all(folder)
    points = len({trial.info.point for trial in trials})
    if config.sweep.trials is not None and config.sweep.trials < points:
        raise BadInput(
            f"sweep.trials: the sweep has {points} configurations already. The value is "
            "the total, not the number to add."
        )
    budget, needed = config.sweep.budget_epochs, budget_to_confirm(trials, config.sweep)
    if (
        budget
        and budget < needed
        and {"confirm", "confirm_seeds"} & changes.get("sweep", {}).keys()
    ):
        raise BadInput(
            f"sweep.confirm: fresh seeds count against sweep.budget_epochs={budget}, which has "
            f"no room for them. Add sweep.budget_epochs={needed}."
        )
    may_grow = grows or folder.outcome() is None or "sweep" in changes
    going_on: list[tuple[StoredRun, TrialConfig]] = []
    compared, stranded, anew = set(), 0, 0
    for trial in (trial for trial in trials if trial.record.data_fingerprint):
        own = parse_config(merged(trial.record.config, changes))
        if not (has_work_left(trial, own) or _was_lifted(trial, changes)):
            # New trials will be ranked against this one, so they need the data that it had.
            data = repr(own.to_tree().get("data"))
            if may_grow and data not in compared and not _was_removed(trial):
                compared.add(data)
                trainable_of(trial.record.config).check_resume(trial, own)
        elif _was_removed(trial) and was_pruned(trial):
            stranded += 1
        elif _was_removed(trial):  # Or else it would be ranked against longer ones.
            anew += 1
            going_on.append((trial, own))
        else:
            try:
                remarks = check_resumable(trial, own)
            except CorruptCheckpoint as error:
                listener(Notice(f"{error} It is trained again from its start."))
                remarks = ()
            for text in () if len(going_on) > anew else remarks:
                listener(Notice(text))
            going_on.append((trial, own))
    lost = "lost their checkpoints to `gc` or sweep.max_disk_gb"
    if stranded:
        listener(Notice(f"{stranded} pruned trial(s) {lost}, and stay pruned."))
    if anew:
        listener(Notice(f"{anew} trial(s) {lost}, and are trained again from their start."))
    return going_on


def _was_removed(trial: StoredRun) -> bool:
    had_some = (
        trial.outcome and trial.history and trainable_of(trial.record.config).SAVES_CHECKPOINTS
    )
    return bool(had_some) and not trial.folder.has_checkpoints()


def _was_lifted(trial: StoredRun, changes: Tree) -> bool:
    """Whether the limit that stopped the trial is among those that this resume sets anew."""
    if trial.cause == Cause.SWEEP_STOPPED:
        return True
    keys = _LIFTED_BY.get(trial.cause, []) if trial.cause else []
    return any(lookup(changes, key) is not ABSENT for key in keys)
