"""`sync`: MLflow catches up with the run folders."""

from collections import Counter
from collections.abc import Callable

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.store.lookup import Store, Stored
from orchestrator.store.sweeps import SweepFolder
from orchestrator.tracking.target import Target, without_credentials
from orchestrator.tracking.tracker import Tracker, sync_command


def sync(store: Store, target: Target, notify: Callable[[str], None], everything: bool) -> int:
    """Returns how many folders were looked at. Without `everything`, only those that are behind.

    Folders that a driver is working on are left to it, and those of another MLflow store alone.
    """
    redo = everything or (target.sqlite_file is not None and not target.sqlite_file.exists())
    due, elsewhere = list[Stored](), Counter[str | None]()
    for owner in store.top_level():
        try:
            uri = owner.record().config["tracking"]["uri"]
            members = [owner, *(owner.trials() if isinstance(owner, SweepFolder) else ())]
            if without_credentials(uri or "") != without_credentials(target.chosen or ""):
                elsewhere[uri] += 1
            elif not owner.is_owned():
                due += [m for m in members if redo or not m.is_tracked_in_full(target.view)]
        except BadInput as error:
            notify(str(error))
    for uri, count in elsewhere.items() if everything else ():
        command = sync_command(Target(store.path, uri))
        notify(f"{count} run(s) and sweep(s) belong to another MLflow store. For those: {command}")
    if due:
        with Tracker(target, notify, live=False) as tracker:
            for folder in sorted(due, key=lambda folder: str(folder.path)):
                tracker.touch(folder)
        if not tracker.complete:
            raise OrchestratorError("MLflow could not be brought up to date.")
    return len(due)
