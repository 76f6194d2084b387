"""A command as a trial: any program, in any environment. Each of its reports is an epoch."""

import json
import math
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from orchestrator import supervisor
from orchestrator.errors import OrchestratorError, OutOfTime, WorkerLost
from orchestrator.run.events import Event, Notice, Output, WorkerResources
from orchestrator.run.output import LOG_FILE, OutputLog
from orchestrator.run.recorder import End, Epoch, Metrics, Recorder
from orchestrator.run.runner import Runner
from orchestrator.script import channel
from orchestrator.store.files import working_copy
from orchestrator.store.runs import FILES, StopRequest
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.environment import environment_for
from orchestrator.trainables.script.logged import MLFLOW_STORE, keep_logged
from orchestrator.trainables.script.placeholders import placeholders
from orchestrator.trainables.script.process import ScriptProcess
from orchestrator.trainables.script.reports import Reports

_TICK_SECONDS = 0.2
_QUOTED_LINES = 15


class ScriptRunner(Runner):
    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        assert isinstance(self.run.config, ScriptConfig)
        self._config = self.run.config
        self.vital_metrics = (self._config.objective.metric,)
        self._reports = Reports(self._config)
        self._news = threading.Event()
        self._opened = ExitStack()
        self._process: ScriptProcess | None = None
        # Whether the command was told to go on, and whether it has reported since it started.
        self._resumed = self._starts_afresh = self._has_reported = False
        # The report that the loop has been given, and how many epochs came before it.
        self._handed_over: tuple[Metrics, int] | None = None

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
        self._reports.buffer.release()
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
        has_steps = bool(run.history) and REPORTED_STEP in run.history[0]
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
        self._process = ScriptProcess(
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
            raise OutOfTime(self._config.trial.out_of_time)
        self._reports.buffer.release_if_due()
        self._log.store()
        alone = self.run.record.trial is None
        while self._reports.remarks:
            remark = self._reports.remarks.popleft()
            yield Notice(remark if alone else f"Trial {self.run.folder.id}: {remark}")
        if (text := self._log.unshown() if alone else "") or not self._reports.waiting:
            yield Output(self.run.folder, text)

    def _next_report(self) -> Metrics:
        report, history = self._reports.waiting[0], self.run.history
        if not self._has_reported and history and (REPORTED_STEP in report or not self._resumed):
            # What it trains again takes the place of what the interrupted one had reported.
            step = report.get(REPORTED_STEP, -math.inf)
            again = (n for n, line in enumerate(history) if (line.get(REPORTED_STEP) or 0) >= step)
            self.run.forget_from(next(again, len(history)))
        self._has_reported = True
        self._store_files()
        self._handed_over = self._reports.waiting.popleft(), self.run.epoch
        return report

    def _record_waiting(self) -> None:
        """After an interruption, the command will go on from behind these reports."""
        self._reports.buffer.release()
        if self._handed_over:
            # It may have come while that report was being saved, so the folder decides.
            report, before = self._handed_over
            self.run.history = self.run.folder.history()
            if self.run.epoch == before:
                self._reports.waiting.appendleft(report)
        while self._reports.waiting:
            self.run.save_epoch(Epoch(self._next_report()))
        self._handed_over = None

    def _judge_exit(self, process: ScriptProcess) -> Iterator[Event]:
        """Once every report of a command that has ended is recorded."""
        if process.status == supervisor.INTERRUPTED:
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
