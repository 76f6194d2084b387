"""Where a machine keeps its own MLflow store for an output_dir that is on shared storage."""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir
from orchestrator.store.paths import AnyPath, is_remote

# Unlike /tmp, it outlasts a reboot.
_LOCAL_DISK = Path("/var/tmp")


def local_folder_for(output_dir: AnyPath) -> Path:
    digest = hashlib.sha256(os.fsencode(str(output_dir.resolve()))).hexdigest()[:12]
    name = re.sub(r"[^\w-]", "", output_dir.resolve().name, flags=re.ASCII)[:40]
    return _local_cache() / "mlflow" / f"{name}-{digest}"


def identity_of(folder: Path) -> str:
    """Random, so that a store which was deleted and made again is another."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # A link gets its content atomically, and only once.
        os.symlink(secrets.token_hex(8), folder / "identity")
    return os.readlink(folder / "identity")


def _local_cache() -> Path:
    """On a cluster, the home folder is often on the network too."""
    if not is_remote(cache_dir()):
        return cache_dir()
    folder = _LOCAL_DISK / f"orchestrator-{os.getuid()}"
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
            return folder
    raise BadInput(
        f"MLflow's SQLite store needs a local disk, and {folder} is not yours to write. Set "
        "ORCHESTRATOR_CACHE to a local folder, or give tracking.uri."
    )
