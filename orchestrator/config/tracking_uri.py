"""Which `tracking.uri` a run gets."""

import os
import re
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.redact import MASK, redact_text

_SUPPORTED = re.compile(r"sqlite:///.|https?://.|(postgresql|mysql|mssql)(\+\w+)?://|databricks")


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
