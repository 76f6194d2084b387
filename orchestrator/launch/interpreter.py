"""How the driver and its workers start and end with little work by the interpreter."""

import atexit
import gc
import os
import sys
import weakref
from contextlib import suppress
from typing import Any, NoReturn

# False in a program that uses the Python interface, and goes on afterwards.
is_the_command = False


def become_the_command() -> None:
    global is_the_command
    is_the_command = True
    collect_seldom()


def collect_seldom() -> None:
    """Importing PyTorch or MLflow makes millions of objects, which need no rescanning."""
    gc.set_threshold(100_000)


def disown_finalisers() -> None:
    """For a fork, whose exit must remove its own temporary folders, and not its parent's."""
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False


def exit_quickly(status: int) -> NoReturn:
    """Exit handlers run, but taking the interpreter apart would cost up to a second more."""
    atexit.unregister(exit_quickly)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
