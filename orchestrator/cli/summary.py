"""Runs a verb that trains, and prints how it ended and what can be done next."""

from collections.abc import Callable

from orchestrator.api.results import RunResult, SweepResult, result_of
from orchestrator.api.summaries import summary_of
from orchestrator.api.training import Listener
from orchestrator.cli.call import Call
from orchestrator.cli.progress import Display
from orchestrator.cli.queueing import queue
from orchestrator.cli.tables import cell, say_conclusion, say_leaderboard
from orchestrator.errors import BadInput, OrchestratorError, UserCodeError
from orchestrator.interrupts import last_signal
from orchestrator.launch import template
from orchestrator.store.lookup import Stored, stored_at
from orchestrator.store.outages import impatient
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import BASELINE, steps_done
from orchestrator.sweeps.analysis.leaderboard import counts_text
from orchestrator.tracking.pages import page_of
from orchestrator.tracking.target import without_credentials
from orchestrator.tracking.tracker import writer_started_early
from orchestrator.trainables import trainable_of

_LEADERS = 10


def train_and_summarise(call: Call, action: Callable[[Listener], RunResult | SweepResult]) -> int:
    if getattr(call.options, "queue", False):
        return queue(call, action)
    display, status = Display(call), None
    try:
        with display, writer_started_early(), template.made_early():
            result = action(display)
    except KeyboardInterrupt:
        if display.started is None:
            raise
        result, status = _so_far(call, display.started.folder), 128 + last_signal()
    except (OrchestratorError, OSError) as error:
        if display.started is None or isinstance(error, BadInput | UserCodeError | BrokenPipeError):
            raise
        call.warn(f"error: {error}")
        result, status = _so_far(call, display.started.folder), 1
    return summarise(call, result, status)


def summarise(call: Call, result: RunResult | SweepResult, status: int | None) -> int:
    """`status` is the exit status of a command that was cut short."""
    if isinstance(result, RunResult):
        _summarise_run(call, result)
        failed = result.status not in ("finished", "stopped")
    else:
        _summarise_sweep(call, result)
        failed = result.best is None
        if status is None:
            summary_of(stored_at(result.dir))  # So that the first `runs` is as quick as later ones.
    call.emit(result.to_json())
    return status or int(failed)


def _so_far(call: Call, folder: Stored) -> RunResult | SweepResult:
    try:
        with impatient():
            return result_of(folder)
    except OSError:
        resume = call.command(folder.output_dir, "resume", folder.id)
        raise OrchestratorError(f"{folder.path} cannot be read. Once it can: {resume}") from None


def _summarise_run(call: Call, result: RunResult) -> None:
    evaluated, own_loop = result.config["eval_only"], not trainable_of(result.config).HAS_MODEL
    reason = f": {result.reason}" if result.reason else "."
    done = f"{result.steps} step(s)" if result.steps else f"{result.epochs} epoch(s)"
    length = "" if evaluated else f" after {done}"
    if result.traceback:
        call.warn(result.traceback)
    call.say(f"\nRun {result.run} {result.status}{length}{reason}", "bold")
    if result.metrics:
        best = f"epoch {result.best_epoch}"
        if result.steps and result.best_epoch:
            best = f"step {steps_done(result.history[: result.best_epoch])}"
        call.say(f"{'Checkpoint of' if evaluated else 'Best'} {best}:")
        _say_metrics(call, result.metrics, every=own_loop)
        if not own_loop and (rows := result.metrics.get(f"{BASELINE}rows")):
            call.say(f"Baseline, by gradient boosting on {rows:,.0f} of the same training rows:")
            own = {k: v for k, v in result.metrics.items() if k.startswith(BASELINE)}
            _say_metrics(call, {k.removeprefix(BASELINE): v for k, v in own.items()}, every=False)
    steps = {"View": ["ui"]}
    if result.status == "diverged" and result.best_checkpoint:
        steps["Retry"] = [f"reload={result.run}", f"optim.lr={result.config['optim']['lr'] / 10:g}"]
    elif result.status in ("interrupted", "failed"):
        steps["Resume"] = ["resume", result.run]
    elif "train" in result.config and not evaluated and result.status != "diverged":
        key = "steps" if result.steps else "epochs"
        steps["Resume"] = ["resume", result.run, f"train.{key}={2 * result.config['train'][key]}"]
    if result.status == "failed" and result.traceback and stored_at(result.dir).code():
        steps["Mended"] = ["resume", result.run, "--update-code"]
    if result.best_checkpoint and not evaluated and not own_loop:
        steps["Evaluate"] = ["eval", result.run]
    _say_next(call, result.dir, steps)


def _summarise_sweep(call: Call, result: SweepResult) -> None:
    summary = result.to_json()
    counts = counts_text(result.counts) or "no trials"
    cost = f", in {result.gpu_hours:.3g} GPU hours" if result.gpu_hours else ""
    call.say(f"\nSweep {result.sweep} {result.status}: {counts}{cost}", "bold")
    listing = call.command(stored_at(result.dir).output_dir, "runs", result.sweep)
    say_leaderboard(call, summary, _LEADERS, f"To see them: {listing}")
    traceback = next((trial.traceback for trial in result.trials if trial.traceback), None)
    if traceback:
        call.warn(f"The first failure:\n{traceback}")
    say_conclusion(call, summary)
    verbs = {"View": "ui", "List": "runs", "Report": "report"}
    steps = {name: [verb, result.sweep] for name, verb in verbs.items()}
    if result.best and len(result.ranking) == 1:
        steps["Table"] = ["compare", result.sweep]
    elif result.best and not result.lineage:
        steps["Retrain"] = ["retrain", result.sweep, "sweep.seeds=5"]
    cut_off = (t.status in ("interrupted", "failed") and t.epochs for t in result.trials)
    if result.status == "interrupted" or any(cut_off):
        steps["Resume"] = ["resume", result.sweep]
    if result.best and result.best.best_checkpoint and trainable_of(result.best.config).HAS_MODEL:
        steps["Evaluate"] = ["eval", result.sweep]
    _say_next(call, result.dir, steps)


def _say_metrics(call: Call, metrics: dict[str, float | None], every: bool) -> None:
    for prefix in ("",) if every else ("val_", "test_"):
        if values := [f"{k} {cell(v)}" for k, v in metrics.items() if k.startswith(prefix)]:
            call.say("  " + "  ".join(values))


def _say_next(call: Call, path: AnyPath, steps: dict[str, list[str]]) -> None:
    folder = stored_at(path)
    uri = folder.record().config["tracking"]["uri"]
    call.say(f"\n  Folder:   {path}")
    for name, words in steps.items():
        if name == "View" and uri and uri.startswith("http"):
            call.say(f"  View:     {without_credentials(uri)}{page_of(folder) or ''}")
            continue
        elsewhere = [f"tracking.uri={uri}"] if name == "View" and uri else []
        call.say(f"  {name + ':':<9} {call.command(folder.output_dir, *words, *elsewhere)}")
