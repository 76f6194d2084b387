"""`--queue` and `wait`.

A queued command does all that it would do before training, and so leaves a folder with its config
and code. When its turn comes, another process resumes that folder.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.api.results import RunResult, SweepResult, result_of
from orchestrator.api.sweeping import conclude_sweep
from orchestrator.api.training import Listener, Postponer, Started
from orchestrator.config.slurm import SlurmConfig
from orchestrator.errors import BadInput, Locked
from orchestrator.launch.dispatch import end_as_stopped
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.queue import entries
from orchestrator.launch.queue.entries import Entry, locked_queue, queue_dir, revive
from orchestrator.launch.slurm.driver import cancel_driver, driver_state, submit_driver
from orchestrator.masking import known_secrets, masked
from orchestrator.redact import redact, redact_text
from orchestrator.run.events import Event
from orchestrator.store.files import remove_file, replace_file
from orchestrator.store.lookup import Stored, stored_at
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.store.queued import COMMAND_LOG, Queued
from orchestrator.store.runs import StopRequest
from orchestrator.store.sweeps import SweepFolder
from orchestrator.trees import Tree, flatten

POLL_SECONDS = 0.25
# In place of the host, in the mark of a command whose driver is a job.
_SLURM = "Slurm"


class _Submitted(Exception):
    def __init__(self, folder: Stored) -> None:
        self.folder = folder


class _Submitter(Postponer):
    def __init__(self, listener: Listener, flags: Sequence[str]) -> None:
        self._listener, self._flags = listener, flags

    def __call__(self, event: Event | Started) -> None:
        self._listener(event)

    def postpone(self, started: Started, launcher: Launcher) -> None:
        if started.folder.outcome() is None:
            _enqueue(started, launcher, self._flags)
            raise _Submitted(started.folder)


def submit(
    action: Callable[[Listener], RunResult | SweepResult], listener: Listener, flags: Sequence[str]
) -> RunResult | SweepResult:
    """Lets `action` go as far as its folder. One that has nothing left to do is not queued."""
    revive()
    try:
        return action(_Submitter(listener, flags))
    except _Submitted as submitted:
        return replace(result_of(submitted.folder), status="queued")


def _enqueue(started: Started, launcher: Launcher, flags: Sequence[str]) -> None:
    folder, config = started.folder, started.config
    for key, value in flatten(config.to_tree()).items():
        if key != "tracking.uri" and redact(value) != value:
            raise BadInput(
                f"{key}: an address in it holds credentials, which are never stored, so "
                f"{folder.id} cannot be queued. Pass them in an environment variable."
            )
    environment = dict(os.environ)
    if (uri := config.tracking.uri) and redact_text(uri) != uri:
        environment["MLFLOW_TRACKING_URI"] = uri
    command = [sys.executable, "-P", "-m", "orchestrator", "resume", str(folder.path), *flags]
    command.append("--from-queue")
    remove_file(folder.path / StopRequest.FILE)
    if config.launcher == "slurm":
        _submit_to_slurm(folder, config.cluster.slurm, command, environment)
        return
    secrets, shown = known_secrets(), masked(environment)
    withheld = [n for n, v in environment.items() if v in secrets or shown[n] != v]
    entry = Entry(
        folder.id,
        launcher.needs(started.allocation),
        command,
        os.getcwd(),
        str(_local_log(folder)),
        {name: value for name, value in environment.items() if name not in withheld},
        withheld,
    )
    Queued(host=socket.gethostname(), entry=str(entry.path)).write(folder.path)
    entries.add(entry, environment)


def _submit_to_slurm(
    folder: Stored, slurm: SlurmConfig, command: list[str], environment: dict[str, str]
) -> None:
    Queued(host=_SLURM, entry=folder.id).write(folder.path)
    try:
        submit_driver(slurm, folder.id, command, _local_log(folder), environment)
    except BaseException:
        leave_queue(folder)
        raise


def _slurm_obstacle(folder: Stored) -> str | None:
    """Takes it out of the queue if its driver's job is gone, as after `scancel`."""
    mark = Queued.read_if_present(folder.path)
    if not (mark and mark.host == _SLURM and mark.is_pending) or folder.is_owned():
        return None
    if (state := driver_state(folder.id)) and state.has_ended:
        leave_queue(folder, "its Slurm job has ended before it did. `resume` goes on.", 1)
        return None
    return f"Slurm ({state.reason})" if state and state.reason != "None" else "Slurm"


def _local_log(folder: Stored) -> Path:
    """An object in S3 cannot be appended to, so there the log goes once it is whole."""
    if isinstance(folder.path, Path):
        return folder.path / COMMAND_LOG
    return queue_dir() / f"{folder.id}.log"


def command_log(folder: Stored) -> AnyPath:
    return local if (local := _local_log(folder)).exists() else folder.path / COMMAND_LOG


def take_turn(folder: Stored) -> bool:
    """For the driver that the queue has started. False if it has nothing to do."""
    while folder.is_owned():  # By the command that queued it, or by a resume in a terminal.
        time.sleep(POLL_SECONDS)
    return folder.is_queued() and folder.outcome() is None


def leave_queue(folder: Stored, error: str | None = None, exit_status: int | None = None) -> None:
    if (mark := Queued.read_if_present(folder.path)) is None:
        return
    if (local := _local_log(folder)).exists() and not isinstance(folder.path, Path):
        replace_file(folder.path / COMMAND_LOG, local.read_bytes())
        local.unlink()
    if error:
        mark.model_copy(update={"error": error, "exit_status": exit_status}).write(folder.path)
    else:
        remove_file(folder.path / Queued.FILE)
    if mark.is_here and (entry := Entry.read(Path(mark.entry))):
        entry.remove()


def withdraw(folder: Stored, request: StopRequest) -> bool:
    """Ends what waits in the queue. False if its turn has come."""
    with locked_queue() as queue:
        entries.revive_among(queue)
        if any(entry.run == folder.id and entry.cards is not None for entry in queue):
            return False
        try:
            with folder.owned():
                if (mark := Queued.read_if_present(folder.path)) and mark.host == _SLURM:
                    cancel_driver(folder.id)
                leave_queue(folder)
                for run in folder.trials() if isinstance(folder, SweepFolder) else [folder]:
                    end_as_stopped(run, request)
                if isinstance(folder, SweepFolder):
                    conclude_sweep(folder, stopped=True)
        except Locked:
            return False
    return True


def with_obstacle(summary: Tree) -> Tree:
    if summary["status"] != "queued":
        return summary
    folder = stored_at(parse_path(summary["dir"]))
    obstacle = _slurm_obstacle(folder) or _waits_for(folder)
    return summary | (
        {"waits_for": obstacle} if folder.is_queued() else {"status": folder.status()}
    )


def _waits_for(folder: Stored) -> str:
    if (mark := Queued.read_if_present(folder.path)) is None:
        return "its start"
    if not mark.is_here:
        return f"its turn on {mark.host}"
    with locked_queue() as queue:
        entry = next((entry for entry in queue if str(entry.path) == mark.entry), None)
        if entry is None:
            return "its turn in another queue"
        return (entry.cards is None and entries.obstacle(entry, queue)) or "its start"


def has_ended(folder: Stored) -> bool:
    """With all that its command does. It also keeps the queue going."""
    revive()
    if folder.owner.path != folder.path and folder.outcome():
        return True
    _slurm_obstacle(stored_at(folder.owner.path))
    is_pending = folder.is_queued() or folder.owner.is_queued()
    # In this order, since a driver holds the lock before it leaves the queue.
    return not (is_pending or folder.is_owned())


def failure(folder: Stored) -> tuple[str, int] | None:
    """The error and the exit status of a queued command that did not see its work through."""
    if (mark := Queued.read_if_present(folder.path)) is None or folder.outcome():
        return None
    lost = f"{folder.id} has left the queue before its end. `logs` may say why."
    return mark.error or lost, mark.exit_status or 1
