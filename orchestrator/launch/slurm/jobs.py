"""The Slurm jobs of one driver. They end with it, even if it is killed."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from orchestrator.config.trial import TrialConfig
from orchestrator.interrupts import uninterrupted
from orchestrator.launch.slurm import commands
from orchestrator.launch.slurm.commands import JobState
from orchestrator.locations import cache_dir
from orchestrator.store.folders import new_id
from orchestrator.store.paths import is_local, parse_path

# Waits for the end of its input, which the driver holds open. The controller may be busy.
_CANCELLER = """trap '' HUP INT TERM; read -r _
for pause in 1 5 30 0; do scancel --name="$2" && break; sleep $pause; done; rm -rf "$1" """
_CANCEL_SECONDS, _LOG_LINES = 20, 15


class Jobs:
    def __init__(self, config: TrialConfig, head: str, token: str, code_root: Path) -> None:
        self.size = size = commands.job_size(config)
        self._name = f"orchestrator-{new_id()}"
        self._request = commands.request(config.cluster.slurm, size)
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("node.py"))]
        self._command += map(str, (code_root, head, size.cpus, size.gpus, config.output_dir))
        # Only ever in the environment, so it is on no command line and in no job's script.
        self._secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        shared = Path(config.output_dir) if is_local(parse_path(config.output_dir)) else cache_dir()
        self._logs = shared / f".{self._name}"
        self._logs.mkdir(mode=0o700, parents=True)
        self._canceller = subprocess.Popen(
            ["/bin/sh", "-c", _CANCELLER, "sh", self._logs, self._name],
            env=commands.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Those that wait or run, by id, as Slurm last told.
        self.live: dict[str, JobState] = {}
        self._cancelled: set[str] = set()

    def submit(self) -> None:
        assert self._canceller.stdin
        job = commands.submit(
            self._name,
            [f"--output={commands.literal(self._logs)}/%j.log", *self._request],
            self._command,
            variables=self._secret,
            # So the canceller also waits for an sbatch that outlives the driver.
            pass_fds=[self._canceller.stdin.fileno()],
        )
        self.live[job] = JobState("PENDING")

    def cancel(self, jobs: list[str]) -> None:
        commands.call("scancel", *jobs)
        self._cancelled.update(jobs)
        self.live = {job: state for job, state in self.live.items() if job not in jobs}

    def refresh(self) -> dict[str, JobState]:
        """Returns those that have ended since the last call."""
        known, before = commands.states(self._name), self.live
        self.live = {
            job: state
            for job, state in known.items()
            if not (state.has_ended or job in self._cancelled)
        }
        return {job: known.get(job, JobState("FAILED")) for job in before if job not in self.live}

    def last_words(self, job: str) -> str:
        with suppress(OSError):
            lines = (self._logs / f"{job}.log").read_text(errors="replace").splitlines()
            return "\n".join(["Its log ends:", *lines[-_LOG_LINES:]])
        return f"It wrote no log. Every node has to see {self._logs.parent} at that path."

    def close(self) -> None:
        with uninterrupted(), suppress(subprocess.TimeoutExpired):
            self._canceller.communicate(timeout=_CANCEL_SECONDS)
