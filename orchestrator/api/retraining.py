"""`retrain`: a stored config with fresh weights, as one run or on several seeds or folds."""

import math
import statistics
from dataclasses import replace

from orchestrator.api.request import Request
from orchestrator.api.results import RunResult, SweepResult, result_of
from orchestrator.api.sweeping import sweep
from orchestrator.api.training import Listener, train
from orchestrator.config.space import Point
from orchestrator.errors import BadInput
from orchestrator.redact import MASK
from orchestrator.run.events import Notice
from orchestrator.run.stored import StoredRun
from orchestrator.store.lookup import stored_at
from orchestrator.store.runs import RunFolder, steps_done
from orchestrator.store.sweeps import SweepFolder
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.repeats import whole_data
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree, merged

# Fresh seeds begin at a multiple of this past the first seed, so that two retrainings share theirs
# and can be paired.
_SEED_STEP = 1000


def retrain(
    reference: str, request: Request, listener: Listener, all_data: bool
) -> RunResult | SweepResult:
    source = result_of(request.store().find_stored(reference))
    runs = _runs_behind(source)
    folder = stored_at(runs[0].dir)
    assert isinstance(folder, RunFolder)
    record = folder.record()
    saved = {key: value for key, value in record.config.items() if key != "sweep"}
    if saved["eval_only"]:
        raise BadInput(f"Run {folder.id} only evaluated a model. Name the run that trained it.")
    if saved.get("name"):  # Otherwise `rm NAME` would delete this run, and keep the sweep.
        saved["name"] = saved["name"].removesuffix("-retrained") + "-retrained"
    if saved["reload"]:  # The original may be gone.
        saved["reload"] = str(folder.start_path)
    if folder.output_dir:
        saved["output_dir"] = str(folder.output_dir)
    saved["tracking"] = {k: v for k, v in saved["tracking"].items() if MASK not in str(v)}
    resources: Tree = {"gpus": None} if saved["resources"]["gpus"] == "auto" else {}
    if all_data:
        saved = _on_all_data(saved, runs)
    elif not saved["resources"]["cpus"]:  # Results on a CPU depend on the threads.
        resources["cpus"] = record.threads
    saved = merged(saved, {"resources": resources} | trainable_of(saved).moved_settings(folder))
    code = trainable_of(saved).stored_code(folder, saved)
    if not kept_its_values(record):
        listener(Notice(f"The values of {folder.id} changed as it trained. It gets the last ones."))
    chosen = {"params": _chosen_values(folder, runs[0], request)}
    tuning = source.tuning and source.tuning.model_copy(update=chosen)
    request = replace(request, saved=saved, code=code, tuning=tuning)
    if not any(override.key in ("sweep.seeds", "sweep.folds") for override in request.overrides):
        return train(request, listener)
    if all_data:
        raise BadInput(
            "--all-data: sweep.seeds and sweep.folds need the validation split. Give just one."
        )
    return sweep(replace(request, saved=_repeated(saved, source)), listener)


def _chosen_values(folder: RunFolder, run: RunResult, request: Request) -> Point:
    """What sweeps chose for it, apart from the seed and what this command changes."""
    earlier = stored_at(folder.owner.path).record().tuning
    swept = StoredRun.read(folder).params_at(math.inf) if run.params else {}
    changed = ("seed.", *(f"{override.key}." for override in request.overrides))
    values = (earlier.params if earlier else {}) | swept
    return {key: value for key, value in values.items() if not f"{key}.".startswith(changed)}


def _repeated(saved: Tree, source: RunResult | SweepResult) -> Tree:
    """On seeds that had no part in choosing it, and on all the folds that had."""
    owner = stored_at(stored_at(source.dir).owner.path)
    config = owner.record().config
    trials = owner.trials() if isinstance(owner, SweepFolder) else []
    last = max([saved["seed"], *(trial.record().config["seed"] for trial in trials)])
    seed = config["seed"] + _SEED_STEP * ((last - config["seed"]) // _SEED_STEP + 1)
    saved = saved | {"seed": seed, "sweep": {"space": {}, "suggested": None}}
    if isinstance(source, SweepResult) and (folds := config["sweep"].get("folds")):
        saved |= {"data": whole_data(saved["data"]), "sweep": saved["sweep"] | {"folds": folds}}
    return saved


def _runs_behind(result: RunResult | SweepResult) -> list[RunResult]:
    """The run itself, or a sweep's winner and then its other repeats."""
    if not isinstance(result, SweepResult):
        return [result]
    if (best := result.best) is None:
        raise BadInput(f"Sweep {result.sweep} has no winner. Name one of its trials.")
    twins = next(entry["runs"] for entry in result.ranking if best.run in entry["runs"])
    return [best, *(t for t in result.trials if t.run in twins and t.run != best.run)]


def _on_all_data(saved: Tree, runs: list[RunResult]) -> Tree:
    if not trainable_of(saved).HAS_MODEL:
        raise BadInput(
            f"--all-data: run {runs[0].run} has a training loop of its own, which decides what it "
            "trains on and for how long."
        )
    until_best = [run.history[: run.best_epoch] for run in runs if run.best_epoch]
    if not until_best:
        raise BadInput(f"--all-data: run {runs[0].run} finished no epoch, so none was best.")
    unit, count = ("steps", steps_done) if saved["train"].get("steps") else ("epochs", len)
    length = statistics.median_high(count(lines) or 0 for lines in until_best)
    data = whole_data(saved["data"])
    return saved | {"data": data, "train": saved["train"] | {"all_data": True, unit: length}}
