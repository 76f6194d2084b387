"""What a failed write to MLflow means, and how to say it."""

import sqlite3

from orchestrator.errors import BadInput, Locked
from orchestrator.redact import redact_text

# MLflow's codes for a request that it understood and turned down.
_REFUSED = {"INVALID_PARAMETER_VALUE", "INVALID_STATE", "BAD_REQUEST", "RESOURCE_DOES_NOT_EXIST"}
_NOT_LET_IN = {"UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED"}
_LONGEST_REASON = 300


class UploadFailed(Exception):
    """Artifacts often lie in a store of their own, which can fail alone."""


def was_refused(error: BaseException) -> bool:
    return getattr(error, "error_code", None) in _REFUSED


def concerns_one_folder(error: Exception) -> bool:
    """If not, the whole store is out of order."""
    damaged = isinstance(error, BadInput) and not isinstance(error, Locked)
    return damaged or isinstance(error, UploadFailed) or was_refused(error)


def reason_for(error: BaseException) -> str:
    if isinstance(error, UploadFailed) and error.__cause__:
        return f"{error} was not uploaded: {reason_for(error.__cause__)}"
    if getattr(error, "error_code", None) in _NOT_LET_IN:
        return (
            "access was refused. Check the credentials in the URI, or MLFLOW_TRACKING_USERNAME, "
            "MLFLOW_TRACKING_PASSWORD and MLFLOW_TRACKING_TOKEN."
        )
    root = error
    while cause := _cause_of(root):
        root = cause
    plain = root if isinstance(root, ConnectionError | TimeoutError | sqlite3.Error) else error
    # Redacted first, since half a URI is no longer recognised.
    return redact_text(str(plain).strip() or repr(plain)).splitlines()[0][:_LONGEST_REASON]


def _cause_of(error: BaseException) -> BaseException | None:
    context = None if error.__suppress_context__ else error.__context__
    # urllib3 gives it as an argument.
    given = next((item for item in error.args if isinstance(item, BaseException)), None)
    return error.__cause__ or context or given
