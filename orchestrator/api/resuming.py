"""`resume`: a run or a sweep goes on from its folder, and reads none of the user's YAML."""

from contextlib import nullcontext
from pathlib import Path

from orchestrator.api.request import Request
from orchestrator.api.results import RunResult, SweepResult, result_of
from orchestrator.api.run_resuming import resume_run
from orchestrator.api.sweep_resuming import resume_sweep
from orchestrator.api.training import Listener
from orchestrator.config.interpolation import resolve
from orchestrator.config.overrides import Override
from orchestrator.config.sweep import SPENDING_KEYS
from orchestrator.config.trial import with_absolute_paths
from orchestrator.errors import BadInput, nearest
from orchestrator.launch.template import foresee
from orchestrator.run.events import Notice
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.damage import mend_below
from orchestrator.store.lookup import Stored, run_of
from orchestrator.store.runs import RunFolder, StopRequest
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree, assign, merged

_MOVES = (
    "resources",
    "cluster",
    "launcher",
    "trial",
    "checkpoint.every",
    "checkpoint.every_minutes",
    "train.graph",
    "output_dir",
    "tracking.uri",
    "data.path",
    "data.test_path",
    # They answer refusals that an earlier release did not have. The fingerprint still decides.
    "data.allow_overlap",
    "data.layout",
    "engine.servers",
    "engine.workers",
)
_EXTENSIONS = ("train.epochs", "train.steps", "train.patience")
_SWEEP_EXTENSIONS = tuple(
    f"sweep.{key}"
    for key in (*SPENDING_KEYS, "search", "target", "confirm", "max_concurrent", "max_disk_gb")
)


def resume(
    reference: str, request: Request, listener: Listener, update_code: bool = False
) -> RunResult | SweepResult:
    store = request.store()
    found = store.find(reference)
    folder = run_of(found) if isinstance(found, Checkpoint) else found
    if folder is None:
        raise BadInput(f"{reference} is a checkpoint without its run. Use reload={reference}.")
    swept = [o for o in request.overrides if o.dimension and isinstance(folder, SweepFolder)]
    changes = _changes([o for o in request.overrides if o not in swept], folder)
    changes["output_dir"] = str(folder.output_dir or store.path)
    foresee(merged(folder.record().config, changes))  # The lock starts a thread.
    with folder.owned(lambda text: listener(Notice(text))):
        _mend(folder)
        trainable = trainable_of(folder.record().config)
        changes = merged(trainable.moved_settings(folder), changes)
        for text in trainable.resume_code(folder, update_code):
            listener(Notice(text))
        if isinstance(folder, RunFolder):
            return resume_run(folder, changes, listener)
        return resume_sweep(folder, changes, swept, listener)


def _mend(folder: Stored) -> None:
    """Readers note what is damaged, and how to mend it."""
    runs = folder.trials() if isinstance(folder, SweepFolder) else [folder]
    for run in runs:
        # A worker can outlive its killed driver, and must not lose the line that it is writing.
        with run.writing() if run.outcome() is None else nullcontext():
            StopRequest.read_if_present(run.path)
    result_of(folder)
    StopRequest.read_if_present(folder.path)
    folder.code()
    mend_below(folder.path)


def _changes(overrides: list[Override], folder: Stored) -> Tree:
    allowed = (
        *_EXTENSIONS,
        *(_SWEEP_EXTENSIONS if isinstance(folder, SweepFolder) else ()),
        *_MOVES,
    )
    ranges = ", and new values to sweep, as in KEY=a,b" if isinstance(folder, SweepFolder) else ""
    changes: Tree = {}
    for override in overrides:
        key = override.key
        if override.dimension or not any(f"{key}.".startswith(f"{name}.") for name in allowed):
            guess = nearest(key, allowed, cutoff=0.85)
            advice = (
                f"To train it again on seeds or folds: orchestrator retrain {folder.id}"
                if key in ("sweep.seeds", "sweep.folds")
                else "To train from these weights with other settings, start a new run: "
                f"orchestrator reload={folder.id}"
            )
            raise BadInput(
                f"{key}: a resume goes on with the same settings. "
                + (f"Did you mean {guess}? " if guess and guess != key else "")
                + f"It takes only {', '.join(allowed)}{ranges}.\n{advice} {key}=..."
            )
        assign(changes, key, override.value)
    return with_absolute_paths(resolve(changes), str(Path.cwd()))
