"""Which MLflow store a run reports to, and how its URI is written."""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from orchestrator.config.tracking_uri import chosen_uri
from orchestrator.errors import BadInput
from orchestrator.locations import cache_dir
from orchestrator.redact import MASK, redact_text
from orchestrator.store.paths import AnyPath, is_local

# Digits and a slash are a port and a path. A database's query may have an '@' of its own.
_SERVER_PASSWORD = re.compile(r"(https?://[^:/\[]*:)(?!\d+/)(.*)@")
_DATABASE_PASSWORD = re.compile(r"([\w+]+://[^:/\[]*:)(?!\d+/)([^?]*)@")
# Unlike /tmp, it outlasts a reboot.
ARTIFACTS = "mlartifacts"
_LOCAL_DISK = Path("/var/tmp")

QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def with_escaped_password(uri: str) -> str:
    """A raw '/', '#' or '@' would make part of it the host: looked up, and named in errors."""
    found = _SERVER_PASSWORD.match(uri) or _DATABASE_PASSWORD.match(uri)
    return f"{found[1]}{quote(unquote(found[2]), safe='')}@{uri[found.end() :]}" if found else uri


def without_credentials(uri: str) -> str:
    """The same for every way in which one store is named."""
    return redact_text(uri).replace(f"{MASK}@", "").rstrip("/")


@dataclass(frozen=True)
class Target:
    output_dir: AnyPath
    chosen: str | None = None

    @classmethod
    def of(cls, output_dir: AnyPath, given_uri: str | None) -> Self:
        return cls(output_dir, chosen_uri(given_uri))

    @cached_property
    def _own_folder(self) -> Path:
        """SQLite needs a local disk, so on shared storage each machine has a store of its own."""
        if is_local(self.output_dir):
            return self.output_dir
        shared = self.output_dir.resolve()
        digest = hashlib.sha256(os.fsencode(str(shared))).hexdigest()[:12]
        name = re.sub(r"[^\w-]", "", shared.name, flags=re.ASCII)[:40]
        return _local_cache() / "mlflow" / f"{name}-{digest}"

    @cached_property
    def view(self) -> str | None:
        """The id of this machine's own store. It is random, so one that is made again differs."""
        if self.chosen or self._own_folder == self.output_dir:
            return None
        self._own_folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # A link gets its content atomically, and only once.
            os.symlink(secrets.token_hex(8), self._own_folder / "identity")
        return os.readlink(self._own_folder / "identity")

    @property
    def sqlite_file(self) -> Path | None:
        if self.chosen is None:
            return self._own_folder / "mlflow.db"
        if self.chosen.startswith("sqlite:///"):
            return Path(self.chosen.removeprefix("sqlite:///").partition("?")[0])
        return None

    @property
    def uri(self) -> str:
        # SQLAlchemy reads '%' and '?' in a URI's path as an escape and a query.
        path = str(self.sqlite_file).replace("%", "%25").replace("?", "%3F")
        return self.chosen or f"sqlite:///{path}"

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    @property
    def artifact_root(self) -> AnyPath | None:
        """None where a server decides."""
        if self.is_server:
            return None
        return (self.sqlite_file.parent if self.sqlite_file else self.output_dir) / ARTIFACTS


def _local_cache() -> Path:
    """On a cluster, the home folder is often on the network too."""
    if is_local(cache_dir()):
        return cache_dir()
    folder = _LOCAL_DISK / f"orchestrator-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            raise PermissionError("it belongs to someone else")
    except OSError as error:
        raise BadInput(
            f"MLflow's SQLite store needs a local disk, and {folder} is not yours to write "
            f"({error}). Set ORCHESTRATOR_CACHE to a local folder, or give tracking.uri."
        ) from None
    return folder
