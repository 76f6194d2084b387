"""What a dataset tells the user as it loads."""

import functools
import logging
import os

_log = logging.getLogger(__name__)

# Ends the doubt of a run of an earlier `data.version`, which leaves unknown classes unscored.
ALL_WRONG = "the model would get them all wrong."


def listed(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:80] for name in names[:most]) + more


@functools.lru_cache(maxsize=4)
def tell(fingerprint: str, remarks: str) -> None:
    """Once, though a command loads its data several times, and so does each Ray worker."""
    if remarks and "RAY_RAYLET_PID" not in os.environ:
        _log.warning("%s", remarks)
