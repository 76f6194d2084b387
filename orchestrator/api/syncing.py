"""`sync`: MLflow catches up with the run folders."""

from collections.abc import Callable

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.redact import redact
from orchestrator.store.lookup import Store, Stored
from orchestrator.tracking.target import Target
from orchestrator.tracking.tracker import Tracker


def sync(store: Store, target: Target, notify: Callable[[str], None], everything: bool) -> int:
    """Returns how many folders were looked at. Without `everything`, only those that are behind.

    Folders that a driver is working on are left to it, and those of another MLflow store alone.
    """
    lost = target.sqlite_file is not None and not target.sqlite_file.exists()
    due = [
        folder
        for folder in store.everything()
        if (everything or lost or not folder.is_tracked_in_full(target.view))
        and not folder.is_owned()
        and _belongs_to(folder, target, notify)
    ]
    if due:
        with Tracker(target, notify, live=False) as tracker:
            for folder in sorted(due, key=lambda folder: str(folder.path)):
                tracker.touch(folder)
        if not tracker.complete:
            raise OrchestratorError("MLflow could not be brought up to date.")
    return len(due)


def _belongs_to(folder: Stored, target: Target, notify: Callable[[str], None]) -> bool:
    try:
        return bool(folder.record().config["tracking"]["uri"] == redact(target.chosen))
    except BadInput as error:
        notify(str(error))
        return False
