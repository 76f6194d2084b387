"""Removes what must not be stored or shown: credentials in URIs, and control characters."""

import re
from typing import Any

MASK = "***"
# A password may hold an unescaped '@' or '/', so take everything up to the last '@'.
# In Azure's addresses, a word without a colon before the '@' is the container.
_USER_INFO = re.compile(
    r"(?<=://)(?:[^\s/:]*:\S*|(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)[^\s/]+)@"
)
# MLflow's viewStateShareKey names a saved view, and is no secret.
_SECRET_QUERY = re.compile(
    r"([?&;](?!viewStateShareKey=)"
    r"[\w.-]{0,40}(?:password|passwd|pwd|token|secret|key|signature|credential|sig)=)[^&;\s'\"]+",
    re.IGNORECASE,
)


def redact_text(text: str) -> str:
    if "://" not in text:
        return text
    return _SECRET_QUERY.sub(rf"\g<1>{MASK}", _USER_INFO.sub(f"{MASK}@", text))


def redact(value: Any) -> Any:
    """A copy of JSON-like data with every string redacted."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return value


def printable(text: str) -> str:
    """Control characters in users' text must not reach the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
