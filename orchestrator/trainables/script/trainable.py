"""A command as a trial: any program, in any environment. Each of its reports is an epoch."""

import json
import math
import re
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.command import STEP, CommandConfig
from orchestrator.config.parameters import check_placeholders, placeholders
from orchestrator.errors import BadInput, OrchestratorError, WorkerLost, suggest
from orchestrator.redact import MASK
from orchestrator.run.events import Event, Notice, Output, WorkerResources
from orchestrator.run.loop import Checked, Trainable
from orchestrator.run.output import LOG_FILE, OutputLog
from orchestrator.run.recorder import End, Epoch, Metrics, Recorder
from orchestrator.run.summary import Trial
from orchestrator.script import channel
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import working_copy
from orchestrator.store.runs import FILES, StopRequest
from orchestrator.trainables.script import guard
from orchestrator.trainables.script.environment import environment_for
from orchestrator.trainables.script.logged import MLFLOW_STORE, keep_logged
from orchestrator.trainables.script.process import Process
from orchestrator.trainables.script.reports import Reports
from orchestrator.trainables.script.scripts import named_files, require_program, script_code

_TICK_SECONDS = 0.2
_QUOTED_LINES = 15
_READS_PARAMS = re.compile(
    r"orchestrator\.params\b|from orchestrator import[^\n]*\bparams\b"
    r"|import orchestrator as (\w+)(?s:.*?)\b\1\.params\b"
)
_REPORTS_BY_ITSELF = re.compile(r"\b(import|from) +(orchestrator|\w*lightning|transformers|trl)\b")


class Command(Trainable):
    CONFIG = CommandConfig

    @staticmethod
    def check(
        config: CommandConfig, start: Checkpoint | None, memo: dict[str, Any] | None = None
    ) -> Checked:
        settings, known = config.trial, {} if memo is None else memo
        if config.sweep.scheduler == "pbt":
            raise BadInput(
                "sweep.scheduler=pbt passes weights between trials, and only a command itself can "
                "read its own. Use sweep.scheduler=asha."
            )
        words = config.words({})
        files = named_files(words, settings.directory)
        if (key := repr((config.command, files))) not in known:
            code = script_code(config.command, files, settings.directory)
            texts = [text for sources in code.modules.values() for text in sources.files.values()]
            source = "\n".join([*config.command, *texts])
            known[key] = code, bool(_READS_PARAMS.search(source)), _REPORTS_BY_ITSELF.search(source)
        code, reads_params, reports_by_itself = known[key]
        check_placeholders(config.command, config.params, reads_params)
        check_placeholders(settings.resume_with, config.params, reads_all=True)
        require_program(words, settings.directory)
        names = settings.metrics.keys() - {STEP}
        for metric, key in config.objective.keys_by_metric.items():
            if names and metric not in {*names, "epoch_seconds"} and not reports_by_itself:
                raise BadInput(f"{key}: no --metric is named '{metric}'. {suggest(metric, names)}")
        return Checked(config, None, "none", None, warning=_about_seeds(config), scripts=code)

    @staticmethod
    def check_resume(run: Trial, config: CommandConfig) -> Iterable[str]:
        words = config.words({}, resuming=True)
        if any(MASK in word and "://" in word for word in words):
            raise BadInput(
                "command: an address in it held credentials, which are never stored, so it cannot "
                "be run again. Pass them to the script in an environment variable."
            )
        require_program(words, config.trial.directory)
        return ()

    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        assert isinstance(self.run.config, CommandConfig)
        self._config = self.run.config
        self.vital_metrics = (self._config.objective.metric,)
        self._reports = Reports(self._config)
        self._news = threading.Event()
        self._opened = ExitStack()
        self._process: Process | None = None
        # Whether the command was told to go on, and whether it has reported since it started.
        self._resumed = self._starts_afresh = self._has_reported = False
        # The report that the loop has been given, and how many epochs came before it.
        self._handed_over: tuple[Metrics, int] | None = None

    def restore(self, run: Recorder, checkpoint: Checkpoint | None) -> None:
        """The command restores itself."""

    def can_pause(self, run: Recorder) -> bool:
        """It would have to be ended just after a report, which is when most scripts save."""
        return False

    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        self._handed_over = None
        if self._process is None:
            self._start(may_resume=True)
        while not self._reports.waiting:
            assert self._process is not None
            if self._process.status is not None:
                yield from self._tick()
                yield from self._judge_exit(self._process)
                if self.is_exhausted:
                    return {}
            elif not self._news.wait(_TICK_SECONDS):
                yield from self._tick()
                if StopRequest.read_if_present(self.run.folder.path):
                    return {}
            self._news.clear()
        yield from self._tick()
        return {self.run: Epoch(self._next_report())}

    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        if self._process is None:  # It was stopped while it waited for its turn.
            return end
        self._process.end()
        if run.record.trial is None:
            yield Output(run.folder, self._log.unshown())
        self._handed_over = None
        self._reports.gathering.release()
        self._reports.waiting.clear()  # It ran on while the driver decided.
        self.close()
        if end.status != "finished":
            return end
        return replace(end, metrics=self._reports.final(run.history[-1] if run.history else {}))

    def close(self) -> None:
        self._opened.close()

    def _start(self, may_resume: bool) -> None:
        config, run, opened = self._config, self.run, self._opened
        settings, began = config.trial, (run.folder.path / LOG_FILE).is_file()
        files, self._store_files = opened.enter_context(working_copy(run.folder.path / FILES))
        files.mkdir(exist_ok=True)
        has_nothing = "dir" in placeholders(config.command) and not any(files.iterdir())
        self._resumed = may_resume and began and bool(settings.resume_with) and not has_nothing
        # With steps, the first report shows from where it goes on. The record stays until then.
        has_steps = bool(run.history) and STEP in run.history[0]
        self._starts_afresh = began and not self._resumed and not has_steps
        if self._starts_afresh:
            shutil.rmtree(files / MLFLOW_STORE, ignore_errors=True)
        kept = [] if self._starts_afresh else run.history
        self._deadline = time.monotonic() + settings.seconds_left(kept)

        scratch = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="trial-")))
        (scratch / channel.PARAMS).write_text(json.dumps(config.params))
        trial = {
            "dir": str(files),
            "in_sweep": run.record.trial is not None,
            "frameworks_report": config.objective.metric not in settings.metrics,
            "frameworks_resume": not settings.resume_with,
        }
        (scratch / channel.TRIAL).write_text(json.dumps(trial))
        paths = {"dir": str(files), "params": str(scratch / channel.PARAMS)}
        words = config.words(paths, self._resumed)

        self._log = opened.enter_context(closing(OutputLog(run.folder)))
        if began:
            self._log.write(f"\n[Started again: {shlex.join(words)}]\n".encode(errors="replace"))
        self._reports = reports = Reports(config)
        opened.callback(lambda: keep_logged(run.folder, files, reports.composed))
        self._process = Process(
            words,
            settings.directory,
            environment_for(
                self.resources, scratch, files / MLFLOW_STORE if settings.hooks else None
            ),
            scratch / channel.MESSAGES,
            self._on_output,
            self._on_message,
            self._news.set,
        )
        opened.callback(self._record_waiting)
        opened.callback(self._process.end)

    def _on_output(self, data: bytes) -> None:
        self._log.write(data)
        self._reports.read_output(data)
        if self._reports.waiting:
            self._news.set()

    def _on_message(self, data: bytes) -> None:
        self._reports.read_messages(data)
        self._news.set()

    def _tick(self) -> Iterator[Event]:
        """Lets the driver hear from a command that takes long over a report."""
        assert self._process is not None
        if self._process.error:
            raise self._process.error
        if time.monotonic() > self._deadline and self._process.status is None:
            raise OrchestratorError(self._config.trial.out_of_time)
        self._reports.gathering.release_if_due()
        self._log.store()
        alone = self.run.record.trial is None
        while self._reports.remarks:
            remark = self._reports.remarks.popleft()
            yield Notice(remark if alone else f"Trial {self.run.folder.id}: {remark}")
        if (text := self._log.unshown() if alone else "") or not self._reports.waiting:
            yield Output(self.run.folder, text)

    def _next_report(self) -> Metrics:
        report, history = self._reports.waiting[0], self.run.history
        if not self._has_reported and history and (STEP in report or not self._resumed):
            # What it trains again takes the place of what the interrupted one had reported.
            step = report.get(STEP, -math.inf)
            again = (n for n, line in enumerate(history) if (line.get(STEP) or 0) >= step)
            self.run.forget_from(next(again, len(history)))
        self._has_reported = True
        self._store_files()
        self._handed_over = self._reports.waiting.popleft(), self.run.epoch
        return report

    def _record_waiting(self) -> None:
        """After an interruption, the command will go on from behind these reports."""
        self._reports.gathering.release()
        if self._handed_over:
            # It may have come while that report was being saved, so the folder decides.
            report, before = self._handed_over
            self.run.history = self.run.folder.history()
            if self.run.epoch == before:
                self._reports.waiting.appendleft(report)
        while self._reports.waiting:
            self.run.save_epoch(Epoch(self._next_report()))
        self._handed_over = None

    def _judge_exit(self, process: Process) -> Iterator[Event]:
        """Once every report of a command that has ended is recorded."""
        if process.status == guard.INTERRUPTED:
            raise WorkerLost("The command was ended from outside.")
        self._reports.finish()
        if self._reports.waiting:
            return
        run, lines = self.run, self._log.lines()
        if process.status and self._resumed and not self._has_reported and run.epoch <= 1:
            # Most scripts print before they save, so it may have had nothing to go on from.
            yield Notice(f"Run {run.folder.id} could not go on, so it starts afresh.")
            self.close()
            self._start(may_resume=False)
            return
        if process.status:
            reason = f"The command {process.ending}."
        elif self._has_reported or (run.epoch and not self._starts_afresh):
            self._reports.remarks.extend(self._reports.warnings())
            yield from self._tick()
            self.is_exhausted = True
            return
        else:
            reason = self._reports.why_none(lines)
            if (
                run.record.trial is None
                and not self._config.trial.metrics
                and not self._reports.final({})
            ):
                yield Notice(reason)
                self.is_exhausted = True
                return
        last = "".join(f"\n  {line}" for line in lines[-_QUOTED_LINES:])
        where = f"\nIts last lines, of {self._log.path}:{last}" if last else " It wrote nothing."
        raise OrchestratorError(reason + where)


def _about_seeds(config: CommandConfig) -> str | None:
    sweep, default = config.sweep, CommandConfig.model_fields["seed"].default
    if "seed" in placeholders(config.command):
        return None
    if sweep.seeds > 1 or sweep.confirm or config.seed != default:
        return (
            "The command has no {seed}, so the seed does not reach it. Unless it draws its own, "
            "trials that differ only in their seed will be the same."
        )
    return None
