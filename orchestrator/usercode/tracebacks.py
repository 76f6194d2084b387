"""Tracebacks that show the user's frames, and none of this project's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import OrchestratorError, UserCodeError

_OURS = (f"{Path(__file__).parent.parent}/", "<frozen ")


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    theirs = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(_OURS)
        and not frame.filename.endswith(("/contextlib.py", "/importlib/__init__.py"))
    ]
    # With no frame of theirs the fault may be ours, and then ours are what there is to see.
    if theirs or isinstance(error, SyntaxError):
        report.stack = traceback.StackSummary.from_list(theirs)
    return "".join(report.format())


@contextmanager
def user_errors(doing: str) -> Iterator[None]:
    """For a block that runs the user's code."""
    try:
        yield
    except (OrchestratorError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        summary = f"{doing} raised {type(error).__name__}: {error}"
        raise UserCodeError(summary, user_traceback(error)) from None
