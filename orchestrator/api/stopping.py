"""`stop`: a word left in a folder, which its driver and its workers read between epochs."""

from orchestrator.store.lookup import Stored
from orchestrator.store.runs import Cause, StopRequest
from orchestrator.store.sweeps import SweepFolder


def stop(folder: Stored) -> bool:
    """False if it is not running. It works on any machine that sees the folder."""
    if folder.status() != "running":
        return False
    if not isinstance(folder, SweepFolder):
        reason = "stopped by the user (orchestrator stop)"
        StopRequest(reason=reason, cause=Cause.RUN_STOPPED).write(folder.path)
        return True
    reason = "the sweep was stopped (orchestrator stop)"
    request = StopRequest(reason=reason, cause=Cause.SWEEP_STOPPED)
    request.write(folder.path)
    # The driver would pass it on only when it next hears from a worker, an epoch too late.
    for trial in folder.trials():
        if trial.outcome() is None and StopRequest.read_if_present(trial.path) is None:
            request.write(trial.path)
    return True
