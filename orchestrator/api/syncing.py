"""`sync`: MLflow catches up with the run folders."""

from collections import Counter
from collections.abc import Callable

from orchestrator.api.request import Request
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.store.lookup import Store, Stored, stored_at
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
            members = [owner, *(owner.trials() if isinstance(owner, SweepFolder) else ())]
            if not is_tracked_at(owner, target):
                elsewhere[_uri_of(owner)] += 1
            elif not owner.is_owned():
                due += [m for m in members if redo or not m.is_tracked_in_full(target.view)]
        except BadInput as error:
            notify(str(error))
    for uri, count in elsewhere.items() if everything else ():
        command = sync_command(Target(store.path, uri))
        notify(f"{count} run(s) and sweep(s) belong to another MLflow store. For those: {command}")
    if due:
        sync_folders(due, target, notify)
    return len(due)


def sync_folders(folders: list[Stored], target: Target, notify: Callable[[str], None]) -> None:
    with Tracker(target, notify, live=False) as tracker:
        for folder in sorted(folders, key=lambda folder: str(folder.path)):
            tracker.touch(folder)
    if not tracker.complete:
        raise OrchestratorError("MLflow could not be brought up to date.")


def is_tracked_at(folder: Stored, target: Target) -> bool:
    return without_credentials(_uri_of(folder) or "") == without_credentials(target.chosen or "")


def tracking_target(folder: Stored, request: Request) -> Target:
    """The store that has this folder. Its credentials were not saved, so the request's count."""
    given, output_dir = request.target(), folder.output_dir or request.store().path
    if is_tracked_at(folder, given):
        return Target(output_dir, given.chosen)
    return Target.of(output_dir, uri) if (uri := _uri_of(folder)) else Target(output_dir)


def _uri_of(folder: Stored) -> str | None:
    uri: str | None = stored_at(folder.owner.path).record().config["tracking"]["uri"]
    return uri
