"""A script as a trial: any program, in any environment. Each of its reports is an epoch."""

import codecs
import math
import shutil
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from orchestrator import supervisor
from orchestrator.errors import Interrupted, OrchestratorError, OutOfTime, WorkerLost
from orchestrator.run.events import Event, Notice, Output, WorkerResources
from orchestrator.run.recorder import End, Epoch, Recorder
from orchestrator.run.runner import Runner
from orchestrator.script import channel
from orchestrator.store.files import remove_folder, working_copy
from orchestrator.store.runs import FILES, LOG_FILE, Cause, StopRequest
from orchestrator.trainables.script.attempt import CONFIGS, Attempt
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.history import History
from orchestrator.trainables.script.logged import MLFLOW_STORE
from orchestrator.trainables.script.placeholders import mentions
from orchestrator.trainables.script.reports import Reports
from orchestrator.trainables.script.transcript import Transcript

_TICK_SECONDS = 0.2
_QUOTED_LINES = 15
# For what a program leaves behind, such as a `tee`, to end by itself.
_LINGER_SECONDS = 1.0
# One that uses more of a core than this is taken to be training.
_BUSY_SHARE = 0.1
# A script has read its source files by then.
_STARTING_SECONDS = 60
_BY_THE_USER = (Cause.RUN_STOPPED, Cause.SWEEP_STOPPED)


class ScriptRunner(Runner):
    def __init__(self, runs: list[Recorder], resources: WorkerResources, device: str) -> None:
        super().__init__(runs, resources, device)
        assert isinstance(self.run.config, ScriptConfig)
        self._config = self.run.config
        self.vital_metrics = (self._config.objective.metric,)
        self._began = (self.run.folder.path / LOG_FILE).is_file()
        self._opened, self._started = ExitStack(), ExitStack()
        self._attempt: Attempt | None = None
        # That of the attempt, or before it that of an earlier job's.
        self._history: History | None = None
        self._has_finished = self._is_recorded = self._starts_afresh = False
        self._was_heard = time.monotonic()
        # Reports past a pause or a limit stay in the transcript, for the job that goes on.
        self._records_all = True
        self._stop_deadline = math.inf
        # When its program left other processes behind, with the reports and CPU time by then.
        self._left: tuple[float, int, float] | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def train_epoch(self, runs: list[Recorder]) -> Generator[Event, None, dict[Recorder, Epoch]]:
        history = self._history = self._history or self._recovered()
        while history.unrecorded <= 0:
            history.revise()
            if history.reports.error:
                raise history.reports.error
            if self._has_finished:
                yield from self._judge_finish(history)
                return {}
            if self._attempt is None:
                self._start(may_resume=True)
            elif self._attempt.process.status is not None:
                yield from self._judge_exit(self._attempt)
            elif self._must_stop_now():
                return {}
            else:
                self._attempt.read(_TICK_SECONDS)
                yield from self._tick(self._attempt)
            history = self._history
        report = history.next_report()
        if self.run.epoch + 1 >= (self.until_epoch or math.inf) and self._resumes(report):
            # Before the driver hears of it, since another worker may then take the trial up.
            self._records_all = False
            yield from self._wind_down(history.recorded + 1, waits_for_save=True)
            report |= history.reports.grouping.reports[history.recorded]
        self._store_files()
        return {self.run: Epoch(report)}

    def can_pause(self, run: Recorder) -> bool:
        is_over = self._history is not None and self._has_finished and not self._history.unrecorded
        return bool(run.history) and self._resumes(run.history[-1]) and not is_over

    def pause(self, run: Recorder) -> bool:
        if not self.can_pause(run):
            return False
        self._records_all = False
        return True

    def conclude(self, run: Recorder, end: End) -> Generator[Event, None, End]:
        if (history := self._history) is None:  # It was stopped while it waited for its turn.
            return end
        attempt, self._records_all = self._attempt, end.cause in _BY_THE_USER
        yield from self._wind_down(history.recorded, waits_for_save=end.status == "stopped")
        if attempt and end.cause == Cause.SWEEP_TARGET:
            attempt.saves.is_writing()
            self._records_all = attempt.saves.has_saved  # Its model may be a later report's.
        self._settle()
        if end.cause == Cause.SWEEP_TARGET:  # It would win, so it must be sound.
            if history.reports.error:
                raise history.reports.error
            if attempt and attempt.process.status and not attempt.was_signalled:
                raise self._failure(f"The command {attempt.process.ending}.")
            if attempt and attempt.cut_a_model and self._config.trial.grace_seconds:
                raise self._failure("Its save outlasted trial.grace_seconds, and was cut short.")
        is_over = self._has_finished and not (history.unrecorded or history.reports.error)
        if end.status == "stopped" and is_over and run.epoch:
            end = End("finished")  # That was its last report.
        elif attempt and attempt.cut_a_file:
            end = replace(end, reason=f"{end.reason}. Its save outlasted trial.grace_seconds")
        if attempt:
            self._started.close()
            attempt.require_unshared_models(end.status == "finished")
        self._is_recorded |= end.status != "stopped" or end.cause == Cause.PRUNED
        self.close()
        if end.status != "finished":
            return end
        reported = run.history[-1] if run.history else {}
        return replace(end, metrics=history.reports.final(reported))

    def close(self) -> None:
        with self._opened, self._started:
            if (attempt := self._attempt) and attempt.process.status is None:
                attempt.end(time.monotonic() + self._config.trial.grace_seconds)
            if self._history and (attempt or not self._records_all):
                self._attempt = None
                self._settle()
                self._history = None

    @cached_property
    def _transcript(self) -> Transcript:
        transcript = Transcript(self.run.folder)
        self._opened.callback(lambda: transcript.close(self._is_recorded))
        return transcript

    def _recovered(self) -> History:
        """The reports that an earlier job has left unrecorded."""
        self._files, self._store_files = self._opened.enter_context(
            working_copy(self.run.folder.path / FILES)
        )
        reports = Reports(self._config)
        for piece in self._transcript.unread():
            reports.read(piece)
        if "cut" in reports.heard:  # Its messages no longer fit the log.
            reports = Reports(self._config)
        self._has_finished = "finished" in reports.heard and reports.error is None
        reports.close(self._has_finished)
        reports.error = None  # The command may have been mended since.
        return History(self.run, reports, self._transcript)

    def _start(self, may_resume: bool) -> None:
        config, run, files, began = self._config, self.run, self._files, self._began
        self._started.close()
        files.mkdir(exist_ok=True)
        is_empty = {path.name for path in files.iterdir()} <= {CONFIGS}
        has_nothing = mentions("dir", config.command, config.params) and is_empty
        resumed = may_resume and began and bool(config.trial.resume_with) and not has_nothing
        # With steps, the first report shows from where it goes on. The record stays until then.
        has_steps = bool(run.history) and REPORTED_STEP in run.history[0]
        self._starts_afresh = began and not resumed and not has_steps
        if self._starts_afresh:
            shutil.rmtree(files / MLFLOW_STORE, ignore_errors=True)
        kept = [] if self._starts_afresh else run.history
        self._deadline = time.monotonic() + config.trial.seconds_left(kept)
        self._was_empty, self._began, self._left = is_empty, True, None
        self._is_recorded = False
        self._attempt = Attempt(
            run, self.resources, self._transcript, files, self._started, resumed, began
        )
        self._history = History(run, self._attempt.reports, self._transcript)
        self._checked_sources = time.monotonic()

    def _resumes(self, report: dict[str, float]) -> bool:
        """Whether the command can go on from this report. At step 0 it has saved nothing."""
        heard = self._history.reports.heard if self._history else {}
        saves = heard.get("validation", {}).get("saves") or (
            not heard and (self.run.folder.path / FILES / channel.CHECKPOINTS).is_file()
        )
        return bool(self._config.trial.resume_with or saves) and report.get(REPORTED_STEP) != 0

    def _must_stop_now(self) -> bool:
        """`stop` waits for the next report, but not for ever."""
        if (request := StopRequest.read_if_present(self.run.folder.path)) is None:
            return False
        waited = time.monotonic() + self._config.trial.grace_seconds
        self._stop_deadline = min(self._stop_deadline, waited)
        return request.cause not in _BY_THE_USER or time.monotonic() >= self._stop_deadline

    def _tick(self, attempt: Attempt) -> Iterator[Event]:
        if time.monotonic() > self._deadline and attempt.process.status is None:
            raise OutOfTime(self._config.trial.out_of_time)
        yield from self._news(attempt)
        attempt.require_own_files()
        if (edited := attempt.edited_config()) and attempt.snapshot.is_mirrored:
            raise Interrupted(
                f"{edited} has changed, and the script reads it by its absolute path, past the "
                "stored copy. Undo the edit and resume, or resume with --update-code."
            )
        if edited or self._began_on_edited_files(attempt):
            yield Notice(f"{self.run.folder.id} may have read an edited file, so it begins again.")
            attempt.end(deadline=0)
            if self._was_empty:
                remove_folder(self._files)
                self._began = False
            self._start(may_resume=True)
        elif attempt.process.has_left_others and attempt.process.status is None:
            yield from self._end_what_is_left(attempt)

    def _news(self, attempt: Attempt) -> Iterator[Event]:
        """Also lets the driver hear from a script that takes long over a report."""
        self._transcript.store()
        remarks, alone = attempt.reports.remarks, self.run.record.trial is None
        while remarks:
            remark = remarks.popleft()
            yield Notice(remark if alone else f"Trial {self.run.folder.id}: {remark}")
        text, attempt.unshown = self._decoder.decode(attempt.unshown), bytearray()
        now = time.monotonic()
        if text or now - self._was_heard > _TICK_SECONDS:
            self._was_heard = now
            yield Output(self.run.folder, text)

    def _began_on_edited_files(self, attempt: Attempt) -> bool:
        """It may have read either version, if it has made no report before the edit."""
        now, has_news = (
            time.monotonic(),
            attempt.reports.count or attempt.process.status is not None,
        )
        if attempt.snapshot.is_mirrored or self._checked_sources == math.inf:
            return False
        if not has_news and now - self._checked_sources < 1:
            return False
        is_over = has_news or time.time() - attempt.began > _STARTING_SECONDS
        self._checked_sources = math.inf if is_over else now
        return attempt.snapshot.is_stale()

    def _end_what_is_left(self, attempt: Attempt) -> Iterator[Event]:
        """Processes that may still be training get the grace after each of their reports."""
        now, count = time.monotonic(), attempt.reports.count
        left, before, used = self._left = self._left or (now, count, attempt.process.cpu_seconds())
        grace = self._config.trial.grace_seconds
        if count > before or not count:
            if now - max(left, attempt.saves.reported) < max(grace, _LINGER_SECONDS):
                return
        elif now - left < max(min(2 * attempt.saves.interval, grace), _LINGER_SECONDS):
            return
        is_busy = attempt.process.cpu_seconds() - used > _BUSY_SHARE * (now - left)
        attempt.end(now + grace)
        attempt.was_signalled = False
        advice = "left processes running, which were ended. If they train, end it with `wait`."
        if count > before or is_busy:
            raise OrchestratorError(f"The command {advice}")
        yield Notice(f"The command of {self.run.folder.id} {advice}")

    def _wind_down(self, recorded: int, waits_for_save: bool) -> Iterator[Event]:
        if (attempt := self._attempt) is None or self._has_finished:
            return
        now, grace = time.monotonic(), self._config.trial.grace_seconds
        if waits_for_save and now < self._stop_deadline:
            for _ in attempt.let_it_save(recorded, now + grace):
                yield from self._news(attempt)
        attempt.end(now + grace)
        yield from self._news(attempt)
        self._note_end(attempt)

    def _note_end(self, attempt: Attempt) -> None:
        by_itself = not (attempt.was_signalled or attempt.was_interrupted)
        self._has_finished = by_itself and attempt.process.status == 0
        attempt.reports.close(self._has_finished)
        if self._has_finished:
            self._transcript.note("finished")

    def _settle(self) -> None:
        """Records what the ended script has reported, as far as that is wanted."""
        history = self._history
        assert history is not None
        if not self._has_finished:
            history.reports.close(has_finished=False)
        # An interruption may have come while a report was being saved, so the folder decides.
        self.run.history = self.run.folder.history()
        if self._records_all:
            history.record_all()
            self._is_recorded |= not self._has_finished
        history.revise()

    def _judge_exit(self, attempt: Attempt) -> Iterator[Event]:
        """Once every complete report of a script that has ended is recorded."""
        history = self._history
        assert history is not None
        yield from self._tick(attempt)
        if attempt is not self._attempt:
            return
        run, process = self.run, attempt.process
        self._note_end(attempt)
        if self._has_finished or history.unrecorded:
            return
        if process.status == supervisor.INTERRUPTED:
            raise WorkerLost("The command was ended from outside.")
        if attempt.was_interrupted and process.status in (0, 1):
            error = WorkerLost if run.record.trial else Interrupted
            raise error("The command was interrupted by a signal.")
        heard = attempt.reports.heard
        went_on = heard["start"]["resumed"] or "resuming" in heard
        if went_on and not attempt.reports.count and run.epoch <= 1:
            # Most scripts print before they save, so it may have had nothing to go on from.
            yield Notice(f"Run {run.folder.id} could not go on, so it starts afresh.")
            (self._files / channel.CHECKPOINTS).unlink(missing_ok=True)
            return self._start(may_resume=False)
        raise self._failure(f"The command {process.ending}.")

    def _judge_finish(self, history: History) -> Iterator[Event]:
        run, reports = self.run, history.reports
        if not (reports.count or (run.epoch and not self._starts_afresh)):
            reason = reports.why_none(self._transcript.log.lines())
            if run.record.trial or self._config.trial.metrics or reports.final({}):
                raise self._failure(reason)
            yield Notice(reason)
        self.is_exhausted = True

    def _failure(self, reason: str) -> OrchestratorError:
        log, self._is_recorded = self._transcript.log, True
        last = "".join(f"\n  {line}" for line in log.lines()[-_QUOTED_LINES:])
        where = f"\nIts last lines, of {log.path}:{last}" if last else " It wrote nothing."
        return OrchestratorError(reason + where)
