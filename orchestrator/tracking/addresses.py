"""Tracking URIs that hold credentials."""

import re
from urllib.parse import quote, unquote

from orchestrator.redact import MASK, redact_text

# Digits and a slash are a port and a path. A database's query may have an '@' of its own.
_SERVER_PASSWORD = re.compile(r"(https?://[^:/\[]*:)(?!\d+/)(.*)@")
_DATABASE_PASSWORD = re.compile(r"([\w+]+://[^:/\[]*:)(?!\d+/)([^?]*)@")


def with_escaped_password(uri: str) -> str:
    """A raw '/', '#' or '@' would make part of it the host: looked up, and named in errors."""
    found = _SERVER_PASSWORD.match(uri) or _DATABASE_PASSWORD.match(uri)
    return f"{found[1]}{quote(unquote(found[2]), safe='')}@{uri[found.end() :]}" if found else uri


def without_credentials(uri: str) -> str:
    """The same for every way in which one store is named."""
    return redact_text(uri).replace(f"{MASK}@", "").rstrip("/")
