"""Which MLflow store a run reports to."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.errors import BadInput
from orchestrator.redact import MASK, redact_text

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
    output_dir: Path
    chosen: str | None = None

    @classmethod
    def of(cls, output_dir: Path, given_uri: str | None) -> Self:
        return cls(output_dir, chosen_uri(given_uri))

    @property
    def sqlite_file(self) -> Path | None:
        if self.chosen is None:
            return self.output_dir / "mlflow.db"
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
    def artifact_root(self) -> Path | None:
        """None where a server decides."""
        if self.is_server:
            return None
        return (self.sqlite_file.parent if self.sqlite_file else self.output_dir) / "mlartifacts"
