"""Which MLflow store a run reports to."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from orchestrator.errors import BadInput
from orchestrator.redact import MASK, redact_text
from orchestrator.store.paths import AnyPath, is_remote
from orchestrator.tracking.local_views import identity_of, local_folder_for

_SUPPORTED = re.compile(r"sqlite:///.|https?://.|(postgresql|mysql|mssql)(\+\w+)?://|databricks")

QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def chosen_uri(given: str | None) -> str | None:
    """The URI from the config or the environment. None is the store in `output_dir`."""
    from_environment = os.environ.get("MLFLOW_TRACKING_URI") or None
    uri = given or from_environment
    if uri is None:
        return None
    if MASK in uri:
        if from_environment and redact_text(from_environment) == uri:
            return from_environment
        raise BadInput(
            f"tracking.uri: the credentials in {uri} were not saved. Give the URI again, as "
            "tracking.uri=... or in MLFLOW_TRACKING_URI."
        )
    if not uri.startswith("sqlite:") and re.search(r"\s.*@", uri, re.DOTALL):
        # It is not shown, since a password with a space would not be masked.
        raise BadInput("tracking.uri: the credentials hold white space. Write a space as %20.")
    if not _SUPPORTED.match(uri):
        raise BadInput(
            f"tracking.uri: '{uri}' is no database or server. Use sqlite:///FILE, "
            "postgresql://..., or the http:// address of an MLflow server."
        )
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{Path(uri.removeprefix('sqlite:///')).expanduser().absolute()}"
    return uri


@dataclass(frozen=True)
class Target:
    output_dir: AnyPath
    chosen: str | None = None

    @classmethod
    def of(cls, output_dir: AnyPath, given_uri: str | None) -> Self:
        return cls(output_dir, chosen_uri(given_uri))

    @cached_property
    def _own_folder(self) -> Path:
        """SQLite needs a local disk."""
        if isinstance(self.output_dir, Path) and not is_remote(self.output_dir):
            return self.output_dir
        return local_folder_for(self.output_dir)

    @cached_property
    def view(self) -> str | None:
        """Tells the stores apart, where each machine has its own for one output_dir."""
        if self.chosen or self._own_folder == self.output_dir:
            return None
        return identity_of(self._own_folder)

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
        return (self.sqlite_file.parent if self.sqlite_file else self.output_dir) / "mlartifacts"
