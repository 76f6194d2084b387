"""Where the user's cache is."""

import os
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("ORCHESTRATOR_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator"
