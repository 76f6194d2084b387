"""The driver as a job of its own, for `--queue`."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.config.slurm import SlurmConfig
from orchestrator.launch.resources import Machine
from orchestrator.launch.slurm import commands
from orchestrator.launch.slurm.commands import JobState, SlurmError

# Slurm itself requeues it after a pre-emption, but neither at its time limit nor after a kill.
# It asks before the driver has tidied up, since Slurm may not wait for that.
_REQUEUER = """trap : TERM; "$@" & wait $!; status=$?
case $(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format='%T %r') in
*TimeLimit) scontrol requeue "$SLURM_JOB_ID" ;;
RUNNING*) [ $status -gt 128 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] &&
    scontrol requeue "$SLURM_JOB_ID" ;;
esac
wait; exit $status"""
_seen: dict[str, tuple[float, JobState | None]] = {}


def submit_driver(
    slurm: SlurmConfig, run: str, command: Sequence[str], log: Path, variables: dict[str, str]
) -> None:
    log.parent.mkdir(0o700, parents=True, exist_ok=True)
    log.touch(0o600)
    # Of an earlier `--queue`, if it still waits.
    cancel_driver(run)
    _seen.pop(run, None)
    words = [*commands.request(slurm, Machine(1, 0)), f"--output={commands.literal(log)}"]
    script = ["/bin/sh", "-c", _REQUEUER, "sh", *command]
    commands.submit(_name(run), words, script, variables=variables | {"PYTHONUNBUFFERED": "1"})
    if (state := _ask(run)) and state.never_starts:
        cancel_driver(run)
        raise SlurmError(
            f"cluster.slurm: Slurm would never start the driver's job, for the reason "
            f"{state.reason}. Ask for something else with `resume {run} --queue`."
        )


def driver_state(run: str) -> JobState | None:
    """None if Slurm cannot be asked from here. An answer holds for some seconds."""
    asked_at, state = _seen.get(run, (-math.inf, None))
    if time.monotonic() - asked_at > commands.SQUEUE_SECONDS:
        _seen[run] = _, state = time.monotonic(), _ask(run)
    return state


def _ask(run: str) -> JobState | None:
    try:
        states = commands.states(_name(run)).values()
    except SlurmError:
        return None
    return next((state for state in states if not state.has_ended), JobState("CANCELLED"))


def cancel_driver(run: str) -> None:
    # One that starts all the same finds nothing to do.
    with suppress(SlurmError):
        commands.call("scancel", f"--name={_name(run)}")


def _name(run: str) -> str:
    return f"orchestrator-driver-{run}"
