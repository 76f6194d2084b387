"""What is shown while a run or a sweep trains: live in a terminal, plain lines elsewhere."""

from contextlib import ExitStack

from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar

from orchestrator.api.training import Started
from orchestrator.cli.call import Call
from orchestrator.cli.sweep_progress import SweepProgress
from orchestrator.cli.tables import cell
from orchestrator.run.events import EpochSaved, Event, Notice, Output, Progress, RunEnded
from orchestrator.store.runs import STEP, EpochLine, RunFolder, metrics_of
from orchestrator.trainables import trainable_of

_WIDE_ENOUGH_FOR_ALL = 110
_NOT_ON_THE_LINE = (
    "train_macro_f1",
    *("neg_loss", "train_err5", "val_err5", "epoch_seconds", "samples_per_second"),
    *("train_perplexity", "train_macro_f1", "train_unknown", "val_unknown"),
)


class Display(ExitStack):
    """A listener. It remembers what started, for the summary after an interruption."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call
        self._view: _RunView | SweepProgress | _OutputView | None = None
        self.started: Started | None = None

    def __call__(self, event: Event | Started) -> None:
        if isinstance(event, Notice):
            self._call.say(event.text, "yellow")
        elif isinstance(event, Started):
            self.started = event
            self._announce(event)
            if event.study:
                self._view = SweepProgress(self._call, event.study, self)
            elif trainable_of(event.config).READS_OUTPUT:
                self._view = _OutputView(self._call)
            else:
                self._view = _RunView(self._call, event, self)
        elif self._view:
            self._view.show(event)

    def _announce(self, started: Started) -> None:
        config, allocation = started.config, started.allocation
        where = f"{allocation.threads} thread(s)" + (
            f" and {allocation.gpus:g} GPU" if allocation.gpus else ""
        )
        if allocation.workers > 1:
            where = f"{allocation.workers} workers with {where} each"
        if allocation.actors:
            where = f"{len(allocation.actors)} processes of {config.to_tree()['engine']['name']}"
        launcher = {"ray": "Ray Tune", "slurm": "Slurm jobs"}.get(config.launcher, "this process")
        what = f"Run {started.folder.id}: {config.name} {config.subject}"
        if started.study:
            what = f"Sweep {started.folder.id}: {config.name}, {config.objective.describe()}"
            what += f" by {started.study.method}"
            if allocation.lanes:
                where = f"as many at a time as fill {allocation.slots} GPU(s)"
            elif allocation.sharing > 1:
                where = f"up to {allocation.slots} at a time, as far as the GPUs have room"
            else:
                where = f"{allocation.slots} at a time, each on {where}"
        self._call.say(f"{what}; {where}, in {launcher}", "bold")
        if warning := config.objective.warning():
            self._call.say(warning, "bold yellow")
        if started.study and (fusion := started.study.folder.record().fusion).width > 1:
            self._call.say(f"Fusion: {fusion.reason}")


class _OutputView:
    """For a single run, which looks as the user's program itself would."""

    def __init__(self, call: Call) -> None:
        self._file = call.console.file

    def show(self, event: Event) -> None:
        if isinstance(event, Output) and event.text:
            encoding = getattr(self._file, "encoding", None) or "utf-8"
            self._file.write(event.text.encode(encoding, "replace").decode(encoding))
            self._file.flush()


class _RunView:
    def __init__(self, call: Call, started: Started, stack: ExitStack) -> None:
        assert isinstance(started.folder, RunFolder)
        self._call, self._epochs = call, started.config.epochs
        self._steps = started.config.steps
        self._earlier = started.folder.history()[-1:]
        self._bar = ProgressBar(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=call.console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=None)
        if call.console.is_terminal and trainable_of(started.config).SHOWS_PROGRESS:
            stack.enter_context(self._bar)

    def show(self, event: Event) -> None:
        if isinstance(event, Progress):
            unit = "report" if self._steps else "epoch"
            label = f"{unit} {event.epoch}/{self._epochs}"
            self._bar.update(self._task, description=label, completed=event.done, total=event.total)
        elif isinstance(event, EpochSaved) and event.line not in self._earlier:
            self._earlier = [event.line]  # A restarted worker reports its last epoch again.
            self._call.say(self._line(event.line))
            self._bar.reset(self._task)
        elif isinstance(event, RunEnded):
            self._bar.update(self._task, visible=False)

    def _line(self, line: EpochLine) -> str:
        shown = {k: v for k, v in metrics_of(line).items() if k not in _NOT_ON_THE_LINE}
        rate = shown.pop("lr", None)
        values = [f"{name} {_fixed(name, value)}" for name, value in shown.items()]
        if self._call.console.width < _WIDE_ENOUGH_FOR_ALL:
            values = [value for value in values if not value.startswith("train_err")]
        if rate is not None:
            values.append(f"lr {rate:.3g}")
        count = f"epoch {line['epoch']:>{len(str(self._epochs))}}/{self._epochs}"
        if self._steps:
            count = f"step {line[STEP]:>{len(str(self._steps))}}/{self._steps}"
        mark = " *" if line["best_epoch"] == line["epoch"] else ""
        return "  ".join([count, *values, f"{line['epoch_seconds']:.1f}s{mark}"])


def _fixed(name: str, value: float | None) -> str:
    if value is not None and "_err" in name:
        return f"{value:5.2f}"
    return f"{value:.4f}" if value is not None and abs(value) < 1e4 else cell(value)
