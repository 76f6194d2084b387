"""What a dataset tells the user as it loads."""

import functools
import logging
import os

_log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=2)
def tell(fingerprint: str, remarks: str) -> None:
    """Once, though a command loads its data several times, and so does each Ray worker."""
    if remarks and "RAY_RAYLET_PID" not in os.environ:
        _log.warning("%s", remarks)
