"""`stop`: a word left in a folder, which its driver and its workers read between epochs."""

from orchestrator.api.queueing import withdraw
from orchestrator.store.lookup import Stored
from orchestrator.store.runs import Cause, StopRequest
from orchestrator.store.sweeps import SweepFolder


def stop(folder: Stored) -> bool:
    """False if it is neither running nor queued. It works on any machine that sees the folder."""
    if (status := folder.status()) not in ("running", "queued"):
        return False
    reason, cause = "stopped by the user (orchestrator stop)", Cause.RUN_STOPPED
    if isinstance(folder, SweepFolder):
        reason, cause = "the sweep was stopped (orchestrator stop)", Cause.SWEEP_STOPPED
    request = StopRequest(reason=reason, cause=cause)
    if status == "queued" and withdraw(folder, request):
        return True
    request.write(folder.path)
    # The driver would pass it on only when it next hears from a worker, an epoch too late.
    for trial in folder.trials() if isinstance(folder, SweepFolder) else ():
        if trial.outcome() is None and StopRequest.read_if_present(trial.path) is None:
            request.write(trial.path)
    return True
