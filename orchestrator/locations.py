"""Where the user's cache is."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def cache_dir() -> Path:
    """Only its owner can enter it, since it holds copies of their data."""
    if chosen := os.environ.get("ORCHESTRATOR_CACHE"):
        folder = Path(chosen).expanduser().absolute()
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator"
    with suppress(OSError):  # Whoever writes there meets it again, and reports it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A sticky folder, such as /tmp, is there for everyone.
        if (mode := folder.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:
            folder.chmod(mode & 0o700)
    return folder
