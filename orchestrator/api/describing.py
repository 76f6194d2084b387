"""`show`: all that is known about one run or sweep."""

from collections import deque

from orchestrator.api.summaries import summary_of
from orchestrator.config.space import Dimension
from orchestrator.store.files import read_end
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath, parse_path
from orchestrator.store.runs import RunFolder
from orchestrator.store.sweeps import SweepFolder, SweepRecord
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code

_LOG_LINES, _LOG_BYTES = 20, 64_000


def describe(folder: Stored) -> Tree:
    """Its usual JSON, and more. A sweep has its winner's curve, checkpoints and log."""
    summary, record = summary_of(folder), folder.record()
    # A trial's command and versions are kept with its sweep.
    origin = (SweepRecord.read_if_present(folder.owner.path) or record).provenance
    code = Code.parse(stored) if (stored := folder.code()) else None
    diff = folder.owner.artifacts / "git.diff"
    details: Tree = {
        "config": record.config,
        "command": origin.command,
        "user": origin.user,
        "code": {
            "git_commit": origin.git_commit,
            "git_diff": str(diff) if origin.git_dirty else None,
            "modules": sorted(code.modules) if code else [],
        },
        "packages": origin.versions,
        "history": [],
        "log": [],
        "traceback": None,
    }
    run = folder if isinstance(folder, RunFolder) else None
    if isinstance(folder, SweepFolder):
        dimensions = map(Dimension.parse, folder.record().space)
        details["space"] = {dimension.key: dimension.describe() for dimension in dimensions}
        # Where no trial has won, the first one tells why.
        shown = summary["best"] or next((trial["run"] for trial in summary["trials"]), None)
        if trial := next((t for t in summary["trials"] if t["run"] == shown), None):
            run, details["checkpoints"] = RunFolder(parse_path(trial["dir"])), trial["checkpoints"]
    if run:
        details |= {
            "history": run.history(run.outcome()),
            "log": _last_lines(run.path / "output.log"),
        }
        if outcome := run.outcome():
            details["packages"] = origin.versions | outcome.packages
            details["traceback"] = outcome.traceback
    return summary | details


def _last_lines(log: AnyPath) -> list[str]:
    if not log.is_file():
        return []
    end = read_end(log, _LOG_BYTES)
    # A progress bar draws itself again after a carriage return.
    lines = (
        line.rstrip("\r").rpartition("\r")[2] for line in end.decode(errors="replace").split("\n")
    )
    return list(deque(filter(None, lines), _LOG_LINES))
