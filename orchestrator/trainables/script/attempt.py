"""One start of a script: what it is given, and how it is ended."""

import json
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator import supervisor
from orchestrator.interrupts import uninterrupted
from orchestrator.run.events import WorkerResources
from orchestrator.run.recorder import Recorder
from orchestrator.script import channel
from orchestrator.script.names import may_be_model
from orchestrator.trainables.script import shared_files
from orchestrator.trainables.script.checks import trial_configs
from orchestrator.trainables.script.config import ScriptConfig
from orchestrator.trainables.script.environment import environment_for, own_port
from orchestrator.trainables.script.logged import keep_logged
from orchestrator.trainables.script.placeholders import CONFIG, WANDB, mentions
from orchestrator.trainables.script.process import ScriptProcess
from orchestrator.trainables.script.reports import Reports, names_of
from orchestrator.trainables.script.saving import SaveWatch
from orchestrator.trainables.script.snapshot import Snapshot
from orchestrator.trainables.script.transcript import Transcript
from orchestrator.usercode.bundle import Code

# Between SIGTERM and SIGKILL, unless it is writing a file.
_TERM_SECONDS = 3
_LOOK_SECONDS = 0.02
# In `{dir}`: the trial's copies for `{config:FILE}`.
CONFIGS = "trial-config"


class Attempt:
    def __init__(
        self,
        run: Recorder,
        resources: WorkerResources,
        transcript: Transcript,
        files: Path,
        opened: ExitStack,
        resumed: bool,
        is_again: bool,
    ) -> None:
        """`opened` takes what is to be cleared up once the command has ended."""
        config = run.config
        assert isinstance(config, ScriptConfig)
        self._config, self._transcript, self.reports = config, transcript, Reports(config)
        self.began, settings = time.time(), config.trial
        # Output that has not been shown. Only a single run shows it.
        self.unshown, self._shows = bytearray(), run.record.trial is None
        self.was_signalled = self.cut_a_file = False
        self.cut_a_model = False
        self._run, self._is_again = run, is_again
        self._guards_files = run.record.trial is not None and not settings.shared_files

        self._scratch = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="trial-")))
        stored = run.folder.code()
        code = Code.parse(stored) if stored else Code(directory=settings.directory, targets=[])
        self.snapshot = Snapshot(code, settings.directory, self._scratch / channel.CODE)
        opened.callback(self.snapshot.close)
        port = opened.enter_context(own_port())
        built_in = self._write_inputs(run, files, port, resumed)
        words = [self.snapshot.word(word) for word in config.words(built_in, resumed)]

        if is_again:
            note = f"\n[Started again: {shlex.join(words)}]\n"
            transcript.log.write(note.encode(errors="replace"))
        transcript.begin(resumed=resumed)
        opened.callback(lambda: keep_logged(run.folder, files, self._composed()))
        self.process = ScriptProcess(
            words,
            self.snapshot.folder(settings.directory),
            environment_for(config, resources, self._scratch, files, port),
            transcript,
            self._scratch / channel.MESSAGES,
        )
        opened.callback(self.process.kill)
        self.saves = SaveWatch(self.process, files)

    def read(self, seconds: float) -> None:
        """Waits that long for more."""
        process, reports = self.process, self.reports
        process.wait(seconds)
        is_still = process.log_is_full or process.status is not None
        logs = None if is_still else self.saves.look_for_logs()
        with uninterrupted():  # Or else a piece could count as read, and never reach the reports.
            for piece in self._transcript.unread():
                reports.read(piece)
                if self._shows and isinstance(piece, bytes):
                    self.unshown += piece
                    del self.unshown[: -(1 << 20)]
        self.saves.note_reports(reports.count)
        if reports.saved_after == reports.count:
            self.saves.note_save()
        if logs is not None and not reports.count:
            self.saves.take_for_logs(logs)
        if is_still:
            self._transcript.trim()
            process.go_on()

    @property
    def was_interrupted(self) -> bool:
        """From outside, whatever its exit status then was."""
        signals = self._scratch / channel.SIGNALS
        caught = set(signals.read_bytes()) if signals.exists() else set()
        noticed = "interrupted" in self.reports.heard or bool(caught & set(channel.ENDING_SIGNALS))
        return self.process.status == supervisor.INTERRUPTED or (noticed and not self.was_signalled)

    def let_it_save(self, recorded: int, deadline: float) -> Iterator[None]:
        """Waits for the save that follows a report. It may finish meanwhile."""
        (self._scratch / channel.HOLD).touch()
        reports, hold = self.reports, self._scratch / channel.HOLD_REPORT
        may_hold = True

        def is_over() -> bool:
            further = reports.count - recorded
            if "validation" in reports.heard and further < 2:
                return False  # A framework holds at its next batch, and its last report has none.
            is_quiet = self.saves.is_safe(further)
            if may_hold and "holds" in reports.heard and self.saves.follows_report:
                hold.touch()
                return self.saves.is_far_from_report()
            return is_quiet

        while self.process.status is None and time.monotonic() < deadline:
            if "held" in reports.heard:
                return
            if may_hold and "held_report" in reports.heard:
                self.saves.is_writing()
                if not self.saves.precedes_report:
                    return
                may_hold, self.saves.saves_first = False, True
                hold.unlink()
                self.read(_TERM_SECONDS)
            if is_over():
                self.process.freeze()
                self.read(_LOOK_SECONDS)
                if is_over():
                    return
                self.process.thaw()
            self.read(_LOOK_SECONDS)
            yield

    def edited_config(self) -> Path | None:
        """One that it has read since the last look. In a mirror, it may have written it itself."""
        paths, self.reports.configs_read = self.reports.configs_read, set()
        for path in self.snapshot.edited_among(map(Path, paths)):
            if not self.snapshot.is_mirrored or path.stat().st_mtime < self.began:
                return path
        return None

    def require_own_files(self) -> None:
        if path := self.reports.heard.get("taken", {}).get("path"):
            raise shared_files.refusal(path)

    def require_unshared_models(self, has_finished: bool) -> None:
        """Once it has ended, and a mirror has handed its files over."""
        if not self._guards_files:
            return
        self.require_own_files()
        config, folder, written = self._config, self._run.folder, self.reports.written
        since = self.began - 0.01  # The clock of files is coarse.
        changed = shared_files.changed_models(folder, config.trial.directory, since, written)
        if self.reports.count > 1:
            changed = shared_files.without_inputs(changed, written, self.saves.first_report)
        seen = shared_files.Sighting(
            began=self._run.record.created if self._is_again else since,
            ended=time.time(),
            changed=changed,
            own={path: count for path, count in written.items() if path in changed},
            needs_one=has_finished and not mentions("dir", config.command, config.params),
        )
        shared_files.require_unshared(folder, seen)

    def end(self, deadline: float) -> None:
        """Until `deadline`, no signal comes while a file is being written."""
        process = self.process

        def is_saving() -> bool:
            self.cut_a_file = process.status is None and self.saves.is_writing()
            return self.cut_a_file and time.monotonic() < deadline

        try:
            process.freeze()
            while is_saving():
                process.thaw()
                while is_saving():
                    self.read(_LOOK_SECONDS)
                process.freeze()
            if process.status is None:
                self.was_signalled, cut = True, self.cut_a_file
                self.cut_a_model = cut and any(map(may_be_model, self.saves.open_files))
                if "held_report" not in self.reports.heard:
                    (self._scratch / channel.HOLD_REPORT).unlink(missing_ok=True)
                process.thaw(ending=True)
                patience = min(_TERM_SECONDS, max(self._config.trial.grace_seconds, 0.1))
                killing = time.monotonic() + patience
                while process.status is None and (time.monotonic() < killing or is_saving()):
                    self.read(_LOOK_SECONDS)
                self.cut_a_file |= cut
        finally:
            process.kill()
        while process.status is None:
            self.read(_LOOK_SECONDS)

    def _write_inputs(self, run: Recorder, files: Path, port: int, resumed: bool) -> dict[str, str]:
        """Returns the values of the placeholders."""
        config, settings, scratch = self._config, self._config.trial, self._scratch
        built_in = {"dir": str(files), "port": str(port), "params": str(scratch / channel.PARAMS)}
        (scratch / channel.PARAMS).write_text(json.dumps(config.values(built_in)))
        pattern = settings.metrics.get(config.objective.metric)
        trial = {
            "dir": str(files),
            "in_sweep": run.record.trial is not None,
            "pattern": pattern,
            "objectives": [] if pattern else names_of(config.objective.metric),
            "taken": shared_files.taken(run.folder) if self._guards_files else {},
            "frameworks_report": pattern is None and not settings.wandb,
            "frameworks_resume": not settings.resume_with,
            "wandb": config.wandb_config(built_in) if settings.wandb else None,
        }
        if settings.wandb:
            trial |= {"objective": config.objective.metric, "direction": config.objective.direction}
            trial["last_report"] = run.history[-1] if resumed and run.history else {}
        (scratch / channel.TRIAL).write_text(json.dumps(trial))
        if settings.wandb:
            (path := scratch / "wandb.json").write_text(json.dumps(trial["wandb"]))
            built_in[f"{WANDB}args_json_file"] = str(path)
        texts = trial_configs(config, built_in, self.snapshot.text_of)
        for index, (name, text) in enumerate(texts.items()):
            # Two of them may have the same name.
            path = files / CONFIGS / (str(index) if index else "") / Path(name).name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            built_in[CONFIG + name] = str(path)
        return built_in

    def _composed(self) -> object:
        """The config of a Hydra application."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self._scratch / channel.COMPOSED).read_bytes())
        return None
