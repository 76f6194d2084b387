"""How long a request waits for storage that is out of reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PATIENCE_SECONDS = 120.0
_is_impatient = ContextVar("is_impatient", default=False)


@contextmanager
def impatient() -> Iterator[None]:
    """In this block and thread, an outage is an error at once."""
    token = _is_impatient.set(True)
    try:
        yield
    finally:
        _is_impatient.reset(token)


def patience() -> float:
    return 0 if _is_impatient.get() else PATIENCE_SECONDS
