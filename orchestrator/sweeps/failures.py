"""Notices a trainable that cannot work at all, before a whole sweep has tried it."""

import re
from collections.abc import Collection
from itertools import islice

from orchestrator.run.stored import StoredRun
from orchestrator.trainables import trainable_of

_FIRST_TRIALS = 5


def fail_alike(trials: Collection[StoredRun]) -> str | None:
    """What to tell the user, if the first trials failed for one reason and none has a result."""
    first = list(islice(trials, _FIRST_TRIALS))
    reasons = [t.outcome.reason or "" for t in first if t.outcome and t.outcome.status == "failed"]
    if len(reasons) < _FIRST_TRIALS or len(set(map(_gist, reasons))) > 1:
        return None
    if not trainable_of(first[0].record.config).FAILS_FAST or any(
        trial.history for trial in trials
    ):
        return None
    return (
        f"The first {_FIRST_TRIALS} trials failed in the same way, so no more were started. "
        f"`resume` tries them again, and then all the others.\n{reasons[0]}"
    )


def _gist(reason: str) -> tuple[str, str]:
    """How it ended and its last line, without the numbers and paths that differ by trial."""
    lines = re.sub(r"\S*[\d/]\S*", "", reason).splitlines() or [""]
    return lines[0], lines[-1]
